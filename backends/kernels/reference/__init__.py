"""Plain torch versions of the fast kernels. They run on any device and in any type, slowly."""
