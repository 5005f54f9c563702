"""The process of a tensor-parallel rank other than 0. Rank 0 runs this module, and sends it each step on stdin."""

import os
import pickle
import signal
import sys
import threading
from queue import SimpleQueue
from typing import IO, Any

from rowmill.backends.model.facts import read_facts
from rowmill.backends.torch.backend import loading_on
from rowmill.backends.torch.packed import open_checkpoint, open_decoder
from rowmill.backends.torch.tensor_parallel import Peers, send
from rowmill.backends.types.execution import ExecutionConfig, ModelFiles
from rowmill.schemas.errors import RowmillError


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Rank 0 decides when this process ends.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    messages: SimpleQueue[Any] = SimpleQueue()
    first = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_listen, args=[messages], daemon=True).start()
    _follow(messages, replies, *first)


def _listen(messages: "SimpleQueue[Any]") -> None:
    """Queue the leader's messages, and exit when it does, even while the main thread waits in a sum."""
    try:
        while True:
            messages.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


def _follow(
    messages: "SimpleQueue[Any]",
    replies: IO[bytes],
    files: ModelFiles,
    execution: ExecutionConfig,
    device: str,
    rank: int,
    meeting_file: str,
) -> None:
    class Follower(Peers):
        def connect(self) -> None:
            send(replies, None)
            super().connect()

    try:
        with loading_on(device, execution) as torch_device:
            facts, peers = read_facts(files), Follower(rank, execution.mesh[1], torch_device, meeting_file)
            decoder, _ = open_decoder(
                open_checkpoint(files, facts, execution)[0], facts, execution, torch_device, peers
            )
    except RowmillError as error:
        return send(replies, str(error))
    while True:
        method, arguments = messages.get()
        getattr(decoder, method)(*arguments)


if __name__ == "__main__":
    main()
