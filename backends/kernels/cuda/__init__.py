"""Triton kernels for CUDA, whose result for a token does not depend on the batch.

No sum is split across programs, and tuning chooses only among tiles that give equal bits. Each kernel reads its row
count from device memory, so one CUDA graph replays every step up to its size, and unused rows cost nothing.
"""
