"""The arithmetic of the packed engine: one set of kernels for each kind of device, behind one protocol."""
