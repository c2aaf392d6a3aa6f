"""Between `functional` and the backends: argument checks, the route a call takes, and autograd."""
