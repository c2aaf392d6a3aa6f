"""The torch backend on a CPU: C++ kernels where they can be built, and `on_torch` for the rest."""
