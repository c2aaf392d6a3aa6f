"""`normsurgery bench`: normsurgery and its peers, timed in one run."""
