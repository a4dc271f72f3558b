"""The server's HTTP routes, which turn requests into calls on runs and the sampler, and encode answers."""
