"""The JAX back end: one decoder over left-padded batches, on a data x model mesh."""
