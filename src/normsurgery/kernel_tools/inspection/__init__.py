"""What a norm would do on a GPU, counted and compiled without one. Nothing here is a timing."""
