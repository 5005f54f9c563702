"""An echoing worker that misbehaves on certain token ids, and notes each row that it finishes. Run as a module."""

import os
import signal
import time
from pathlib import Path

from benchmarks.echo_worker import echo, serve
from rowmill.backends.types.results import EngineOutput

KILLS, HANGS, RAISES, KILLS_ONCE = range(310, 314)


class FaultyBackend:
    def __init__(self):
        self._folder = Path(os.environ["FAULTY_WORKER_FOLDER"])
        if (self._folder / "cannot-load").exists():
            os._exit(7)

    def run(self, groups):
        for group in groups:
            for request in group.requests:
                if not (self._folder / "mended").exists():
                    self._misbehave(request.prompt)
                yield EngineOutput([(group.id, result) for result in echo(request)])
                with (self._folder / "computed").open("a") as log:
                    log.write("x")

    def _misbehave(self, prompt):
        if KILLS_ONCE in prompt:
            (self._folder / "mended").touch()
        if KILLS in prompt or KILLS_ONCE in prompt:
            os.kill(os.getpid(), signal.SIGKILL)
        if RAISES in prompt:
            raise IndexError("index out of range in self")
        if HANGS in prompt:
            time.sleep(999)


if __name__ == "__main__":
    serve(FaultyBackend)
