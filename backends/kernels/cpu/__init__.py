"""Compiled CPU kernels. Each result is summed in one fixed order, whatever the batch or the thread count."""
