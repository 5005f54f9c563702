"""Finds similar vectors and texts. No result depends on how rows are batched, on threads or on the BLAS."""
