"""What the kernels need from a GPU, and the same from Triton's interpreter, which runs them on the host."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
import psutil
import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from rowmill.backends.devices import interprets_cuda
from rowmill.backends.model.tensors import to_numpy, to_torch
from rowmill.backends.types.outputs import Pending

Value = TypeVar("Value")
# The tensor memory accelerator takes rows that start at a multiple of so many bytes.
_TMA_ALIGNMENT = 16
_TIMED_RUNS = 3
# Registers per multiprocessor, and the limit per thread.
_REGISTERS, _MAX_REGISTERS = 65536, 255


class Rows(NamedTuple):
    """Activations on the device, of which only the first rows are in use."""

    values: torch.Tensor  # [capacity, width]
    # The number of rows in use: one int32, on the device.
    used: torch.Tensor


def with_all_registers(warps: int) -> dict[str, int]:
    """Launch options with a register limit. Without one, the assembler spills registers to fit one more program in."""
    return {"num_warps": warps, "maxnreg": min(_MAX_REGISTERS, _REGISTERS // (32 * warps))}


class Gpu:
    """A CUDA device. No method waits for the device; only calling a `Pending` does."""

    # Whether timings on this device are meaningful.
    is_real = True
    only_compiles = False

    def __init__(self, name: str) -> None:
        self.place = torch.device(name)
        torch.cuda.set_device(self.place)
        properties = triton.runtime.driver.active.utils.get_device_properties(self.place.index)
        self.multiprocessors: int = properties["multiprocessor_count"]
        # The shared memory that one program may use, in bytes.
        self.shared_memory: int = properties["max_shared_mem"]
        major, minor = torch.cuda.get_device_capability(self.place)
        self.capability: int = 10 * major + minor
        self._side_stream = torch.cuda.Stream()
        self.forget_graphs()

    def takes_descriptors(self, *matrices: torch.Tensor) -> bool:
        """Whether the tensor memory accelerator (TMA) can load tiles of these matrices."""
        aligned = (matrix.data_ptr() | matrix.stride(0) * matrix.itemsize for matrix in matrices)
        return 90 <= self.capability < 120 and not any(bits % _TMA_ALIGNMENT for bits in aligned)

    def descriptor(self, matrix: torch.Tensor, rows: int, columns: int) -> Any:
        """A TMA descriptor for [rows, columns] tiles. Values beyond the matrix read as 0."""
        return TensorDescriptor.from_tensor(matrix, [rows, columns])

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        # Otherwise the compiler would choose, for each variant, whether to fuse a multiply and an add.
        kernel.run(*arguments, grid=grid, warmup=self.only_compiles, enable_fp_fusion=False, **options)

    def compile(self, work: Callable[[], Any]) -> None:
        """Compile the kernels that `work` launches, on all cores at once, and run none of them."""
        self.only_compiles = True
        try:
            with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads, triton.AsyncCompileMode(threads):
                work()
        finally:
            self.only_compiles = False

    def seconds(self, calls: Sequence[Callable[[], Any]]) -> float:
        """The mean time of `calls` within a graph. Each must have run before, and must allocate nothing."""
        graph, marks = torch.cuda.CUDAGraph(), [torch.cuda.Event(enable_timing=True) for _ in range(_TIMED_RUNS + 1)]
        with self._capturing(graph):
            for call in calls:
                call()
        for mark in marks:
            graph.replay()
            mark.record()
        marks[-1].synchronize()
        return min(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) / 1e3 / len(calls)

    def call(self, work: Callable[[], None]) -> None:
        """Run torch operations within a step, so that a graph records them like launches."""
        if not self.only_compiles:
            work()

    def empty(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.place)

    def upload(self, array: np.ndarray, target: torch.Tensor | None = None) -> torch.Tensor:
        """Copy an array to the device without waiting. torch keeps the pinned buffer until the copy is done."""
        source = to_torch(np.ascontiguousarray(array))
        staged = torch.empty(source.shape, dtype=source.dtype, pin_memory=True)
        _copy_on_host(source, staged)
        target = self.empty(*source.shape, dtype=source.dtype) if target is None else target
        return target.copy_(staged, non_blocking=True)

    def download(self, tensor: torch.Tensor) -> Pending[np.ndarray]:
        host, arrived = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True), torch.cuda.Event()
        host.copy_(tensor, non_blocking=True)
        arrived.record()

        def wait() -> np.ndarray:
            arrived.synchronize()
            return host.numpy()

        return wait

    def capture(self, work: Callable[[], Value]) -> Callable[[], Value]:
        """Record the launches of `work` without running them. Graphs share memory, and so overwrite each other."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.empty_cache()  # A graph's pool cannot take what torch keeps for ordinary tensors.
        with self._capturing(graph, self._pool):
            result = work()

        def replay() -> Value:
            graph.replay()
            return result

        return replay

    def forget_graphs(self) -> None:
        """Start a new memory pool, since torch captures no new graph into a pool whose graphs are all gone."""
        self._pool = torch.cuda.graph_pool_handle()

    def free_memory(self) -> int:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    def peak_memory(self, work: Callable[[], Any]) -> int:
        """The peak memory of `work`, beyond what is already in use."""
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        work()
        return torch.cuda.max_memory_reserved() - before

    @contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph, pool: Any = None) -> Iterator[None]:
        with _no_collections(), torch.cuda.stream(self._side_stream):
            # Other threads, such as those that fetch images, may go on using the GPU.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                yield
            finally:
                graph.capture_end()


class Interpreter(Gpu):
    """Runs the kernels in Triton's interpreter, for development without a GPU. Slow, and wrong in bfloat16."""

    is_real = False

    def __init__(self) -> None:
        self.place, self.multiprocessors, self.shared_memory = torch.device("cpu"), 2, 227 * 1024
        self.capability = 90
        self._recorded: list[Callable[[], None]] | None = None
        self._allocated = 0

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        def run() -> None:
            with np.errstate(all="ignore"):
                kernel[grid](*arguments, **options)

        self.call(run)

    def compile(self, work: Callable[[], Any]) -> None:
        """Nothing is compiled here."""

    def call(self, work: Callable[[], None]) -> None:
        if self._recorded is None:
            work()
        else:
            self._recorded.append(work)

    def empty(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        """Filled with NaN or a large negative number, to expose kernels that read uninitialised memory."""
        tensor = torch.full(shape, torch.nan if dtype.is_floating_point else -(2**30), dtype=dtype)
        self._allocated += tensor.nbytes
        return tensor

    def upload(self, array: np.ndarray, target: torch.Tensor | None = None) -> torch.Tensor:
        source = to_torch(np.ascontiguousarray(array))
        return _copy_on_host(source, torch.empty_like(source) if target is None else target)

    def download(self, tensor: torch.Tensor) -> Pending[np.ndarray]:
        return tensor.clone().numpy

    def capture(self, work: Callable[[], Value]) -> Callable[[], Value]:
        """Like a CUDA graph, replays the launches with their original arguments."""
        launches: list[Callable[[], None]] = []
        self._recorded = launches
        try:
            with _no_collections():
                result = work()
        finally:
            self._recorded = None

        def replay() -> Value:
            for launch in launches:
                launch()
            return result

        return replay

    def forget_graphs(self) -> None:
        """Nothing to do: recorded launches share no memory."""

    def free_memory(self) -> int:
        return min(psutil.virtual_memory().available, 2**30)

    def peak_memory(self, work: Callable[[], Any]) -> int:
        before = self._allocated
        work()
        return self._allocated - before


@contextmanager
def _no_collections() -> Iterator[None]:
    """Destroying a dead graph during a capture spoils the capture, so the garbage collector waits."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _copy_on_host(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Copy through NumPy, since torch takes longer to wake its threads than to copy."""
    np.copyto(to_numpy(target), to_numpy(source))
    return target


def open_device(name: str) -> Gpu:
    return Interpreter() if interprets_cuda() else Gpu(name)
