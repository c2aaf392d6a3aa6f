"""In a file of its own, so that any part can read it without importing the whole package."""

__version__ = "0.4.0"
