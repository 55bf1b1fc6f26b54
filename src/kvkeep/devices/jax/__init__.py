"""Pages held in JAX arrays, which every step donates and replaces."""
