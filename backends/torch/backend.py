"""Loads a model and builds its engine, for one replica."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

import numba
import torch

from rowmill.backends.devices import interprets_cuda
from rowmill.backends.memory import is_out_of_memory, return_freed_memory
from rowmill.backends.model.facts import ModelFacts, read_facts
from rowmill.backends.model.families import DECODING
from rowmill.backends.types.execution import Backend, ExecutionConfig, ModelFiles
from rowmill.schemas.errors import JobError


def open_backend(files: ModelFiles, execution: ExecutionConfig, replica: int) -> Backend:
    with loading_on(execution.devices[replica], execution) as device:
        return _open(files, read_facts(files), execution, device)


@contextmanager
def loading_on(device: str, execution: ExecutionConfig) -> Iterator[str]:
    """Set this process's device and threads around loading a model. Yields torch's name for the device."""
    threads = max(1, execution.limits.threads // execution.mesh[1])
    if device.startswith("cuda") and interprets_cuda():
        device = "cpu"
    # Beside rowmill's kernels, torch only merges adapters, pools, and runs towers and heads. It gets one thread there,
    # since its thread count would change bits.
    has_fast_kernels = execution.kernels in ("cpu", "cuda")
    torch.set_num_threads(1 if has_fast_kernels else threads)
    if device.startswith("cuda"):
        torch.cuda.set_device(device)
    try:
        yield device
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise JobError(
            f"The model and its cache do not fit on {device}. Use a smaller model.dtype or hardware.cache_memory, "
            "or split it with hardware.tensor_parallel."
        ) from None
    # Two thread pools that take turns on the same cores would spin against each other.
    torch_computes_here = device == "cpu" and not has_fast_kernels
    numba.set_num_threads(1 if torch_computes_here else min(threads, numba.config.NUMBA_NUM_THREADS))
    return_freed_memory()


def _open(files: ModelFiles, facts: ModelFacts, execution: ExecutionConfig, device: str) -> Backend:
    """Import only the engine that is needed, so that the packed decoder starts without transformers' model code."""
    if facts.is_decoder and execution.engine == "packed":
        module = "packed"
    elif execution.task.kind in DECODING:
        module = "left_pad"
    elif facts.speech:
        module = "transcriber"
    else:
        module = "image_encoder" if facts.reads_images else "text_encoder"
    return import_module(f"rowmill.backends.torch.{module}").open_model(files, facts, execution, device)
