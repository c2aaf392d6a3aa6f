"""The torch backend: the same contract from stock operators, on any device."""
