"""A run's folder: what is tried before a run, what is recorded of it, and how older ones open."""
