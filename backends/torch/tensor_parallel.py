"""Tensor parallelism over one process for each device. Rank 0 schedules, and sends each step to the other ranks."""

import os
import pickle
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import IO, Any

import psutil
import torch
import torch.distributed as distributed

from rowmill.backends.devices import find_machine
from rowmill.backends.engine.decoder import PackedDecoder
from rowmill.backends.memory import is_out_of_memory
from rowmill.backends.types.batch import ScheduledBatch
from rowmill.backends.types.execution import ExecutionConfig, ModelFiles
from rowmill.backends.types.outputs import Outputs
from rowmill.schemas.errors import JobError, RunError

# How long ranks wait for one that is compiling or loading. A replica that hangs is ended sooner from outside.
_TIMEOUT = timedelta(hours=1)


class Peers:
    """One rank's handle on the process group."""

    def __init__(self, rank: int, count: int, device: str, meeting_file: str) -> None:
        self.rank, self.count, self._device, self._meeting_file = rank, count, device, meeting_file
        self._is_apart = False

    def connect(self) -> None:
        """Join the group, once the weights are loaded.

        All ranks are on one machine, so they listen only on loopback.
        """
        loopback = next(name for name in psutil.net_if_addrs() if name.startswith("lo"))
        os.environ |= dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], loopback)
        if distributed.is_initialized():
            distributed.destroy_process_group()
        distributed.init_process_group(
            "gloo" if self._device == "cpu" else "nccl", Path(self._meeting_file).as_uri(), _TIMEOUT, self.count,
            self.rank,
        )  # fmt: skip

    def sum(self, tensor: torch.Tensor) -> None:
        """Sum a tensor over the ranks in place, in rank order.

        An all-reduce would add in an order that depends on the tensor's size, and so on the batch. Here each rank gets
        one piece of every rank's tensor, adds those by rank, and hands its sum to all, which moves as many bytes.
        """
        values = tensor.reshape(-1)
        if not len(values):
            return
        sent = torch.nn.functional.pad(values, (0, spare)) if (spare := -len(values) % self.count) else values
        pieces = sent.new_empty(self.count, len(sent) // self.count)
        if not self._is_apart:
            distributed.all_to_all_single(pieces.view(-1), sent)
        total = pieces[0].float()
        for piece in pieces[1:]:
            total += piece
        summed_piece = total.to(tensor.dtype, copy=True)
        if not self._is_apart:
            distributed.all_gather(list(pieces), summed_piece)
        tensor.copy_(pieces.view(-1)[: len(values)].view_as(tensor))

    @contextmanager
    def apart(self) -> Iterator[None]:
        """Within this block `sum` allocates but does not communicate, so a rank out of memory blocks no other."""
        self._is_apart = True
        try:
            yield
        finally:
            self._is_apart = False

    def least(self, number: int) -> int:
        """The minimum of `number` over all ranks."""
        numbers = torch.tensor([number], device=self._device)
        distributed.all_reduce(numbers, distributed.ReduceOp.MIN)
        return int(numbers)


class Leader(Peers):
    """Rank 0, which owns the processes of the other ranks."""

    def __init__(self, files: ModelFiles, execution: ExecutionConfig, device: str) -> None:
        """Starts the other ranks, which load their shards meanwhile."""
        folder = tempfile.TemporaryDirectory(prefix="rowmill-")
        super().__init__(0, execution.mesh[1], device, f"{folder.name}/meeting")
        command = [sys.executable, "-P", "-m", "rowmill.backends.torch.follower"]
        self._followers = [
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(1, self.count)
        ]
        weakref.finalize(self, _end, self._followers, folder)
        kind, _, first = device.partition(":")
        indices = find_machine(kind).indices if first else ()
        for rank, follower in enumerate(self._followers, 1):
            follower_device = f"{kind}:{indices[indices.index(int(first)) + rank]}" if first else device
            send(follower.stdin, (files, execution, follower_device, rank, self._meeting_file))

    def connect(self) -> None:
        for rank, follower in enumerate(self._followers, 1):
            try:
                problem = pickle.load(follower.stdout)  # type: ignore[arg-type]
            except EOFError:
                raise RunError(f"The process of tensor-parallel rank {rank} ended while loading the model.") from None
            if problem:
                raise JobError(problem)
        super().connect()

    def tell(self, method: str, *arguments: Any) -> None:
        """Have every other rank call this method of its decoder."""
        for follower in self._followers:
            send(follower.stdin, (method, arguments))


class SplitDecoder:
    """The model runner of rank 0, which has the other ranks run each step with it."""

    def __init__(self, decoder: PackedDecoder, leader: Leader) -> None:
        self._decoder, self._leader = decoder, leader

    def reserve(self, blocks: int) -> None:
        self._decoder.reserve(blocks)
        self._leader.tell("reserve", blocks)

    def forward(self, batch: ScheduledBatch) -> Outputs:
        step = self._decoder.prepare_batch(batch)
        self._leader.tell("run", step)
        try:
            return self._decoder.run(step)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
        # The other ranks are inside the step, so it cannot be retried in smaller pieces.
        raise JobError("A step does not fit on one of the model's devices. Lower hardware.max_batch_tokens.")


def send(pipe: IO[bytes] | None, message: Any) -> None:
    assert pipe is not None
    pickle.dump(message, pipe)
    pipe.flush()


def _end(followers: "list[subprocess.Popen[bytes]]", folder: "tempfile.TemporaryDirectory[str]") -> None:
    for follower in followers:
        follower.kill()
        follower.communicate()
    folder.cleanup()
