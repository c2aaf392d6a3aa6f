"""One module for each library, imported only when a model or a user calls for it."""
