"""What checks, counts, times and tunes our kernels. The commands of those names are built on it."""
