"""The JAX back end: one decoder over a paged cache, on a data x model mesh."""
