"""The plain twin of the fast kernels, in torch. It runs on any device and in any type, slowly."""
