"""`normsurgery tune`: timing other launch plans, and keeping those that are right and faster."""
