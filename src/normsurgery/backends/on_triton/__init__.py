"""The Triton backend. Importing it imports Triton."""
