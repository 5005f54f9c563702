"""Triton kernels for CUDA, whose result for a token does not depend on the batch.

No sum is split over programs, and nothing is tuned by timing. Each kernel reads from the device how many rows there
are, so one CUDA graph replays every step up to its size, and the spare rows cost nothing.
"""
