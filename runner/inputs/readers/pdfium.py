"""Takes texts and pictures out of PDFs, within limits. It talks to `pdf_worker.py`, which runs in subprocesses."""

import json
import os
import signal
import socket
import subprocess
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from rowmill.schemas.errors import RunError


class Limits(NamedTuple):
    """What one PDF may take."""

    size: int = 1 << 30
    pages: int = 20_000
    characters: int = 100_000_000
    memory: int = 2 << 30
    # Of an image within a page that is drawn.
    pixels: int = 500_000_000
    # Of processor time: for one picture, and with an allowance for each page, for the file's text.
    seconds: float = 30
    seconds_per_page: float = 0.1


LIMITS = Limits()
COMMAND = [sys.executable, "-P", str(Path(__file__).with_name("pdf_worker.py"))]


class PdfText(NamedTuple):
    """The text of each page of a PDF, or else the sentence that says why there is none."""

    pages: list[str]
    error: str | None = None
    # Whether a crash or a limit ended the reading. Another try, machine or release may get the pages.
    is_cut_off: bool = False


class PdfiumFailure(Exception):
    """PDFium crashed, or ran out of time or memory. The message says which."""


class Pdfium:
    """A pool of processes that run PDFium. Each thread that calls at the same time gets one."""

    def __init__(self) -> None:
        self._idle: list[_Process] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Pdfium, ()

    def text(self, pdf: IO[bytes]) -> PdfText:
        try:
            reply = json.loads(self._call(pdf, None))
        except PdfiumFailure as failure:
            return PdfText([], f"the PDF cannot be read: {failure}. Mend or split it.", True)
        if limit := reply.get("exceeds"):
            return PdfText([], f"the PDF has over {getattr(LIMITS, limit):,} {limit}. Split it.", True)
        if "error" in reply:
            return PdfText([], f"the PDF cannot be read: {reply['error']}. Mend or decrypt it.")
        return PdfText(reply["texts"])

    def picture(self, pdf: IO[bytes], index: int) -> bytes:
        """The page at `index`, from 0, as a JPEG file. Raises PdfiumFailure."""
        return self._call(pdf, index)

    def _call(self, pdf: IO[bytes], page: int | None) -> bytes:
        try:
            process = self._idle.pop()
        except IndexError:
            process = _Process()
        result, exit_code = process.call({"page": page, "limits": LIMITS._asdict()}, pdf)
        self._idle.append(process)
        if exit_code in (-signal.SIGPROF, -signal.SIGALRM):
            raise PdfiumFailure("PDFium ran out of time")
        if exit_code:
            raise PdfiumFailure(f"PDFium crashed, or needed over {LIMITS.memory >> 20:,} MiB of memory")
        return result


class _Process:
    """One running `pdf_worker.py`. It ends with this object, or when the socket closes because we were killed."""

    def __init__(self) -> None:
        self._channel, theirs = socket.socketpair()
        with theirs:
            # PDFium may quote the document in what it prints.
            quiet = subprocess.DEVNULL
            process = subprocess.Popen(COMMAND, stdin=theirs.fileno(), stdout=quiet, stderr=quiet, process_group=0)
        weakref.finalize(self, _stop, process, self._channel)

    def call(self, request: dict[str, Any], pdf: IO[bytes]) -> tuple[bytes, int]:
        """What the request's fork wrote, and its exit code."""
        ours, theirs = os.pipe()
        with suppress(ConnectionError), os.fdopen(ours, "rb") as pipe:
            with os.fdopen(theirs, "wb"):
                socket.send_fds(self._channel, [json.dumps(request).encode()], [pdf.fileno(), theirs])
            result = pipe.read()
            if exit_code := self._channel.recv(16):
                return result, int(exit_code)
        raise RunError("The process that reads PDFs has ended. Check that pypdfium2 imports, and run the job again.")


def _stop(process: "subprocess.Popen[bytes]", channel: socket.socket) -> None:
    with suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    channel.close()
