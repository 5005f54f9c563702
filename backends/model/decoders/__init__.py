"""The decoders that rowmill's own kernels run: the table of model types, their shapes, and the weight loader."""
