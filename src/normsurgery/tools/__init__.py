"""Measuring: bench, tune, check, inspect and audit, and what only they use. Each loads on first use."""
