"""A program that runs PDFium: a request comes in over the socket that is its stdin, and an exit code goes back.

A request brings two open files: the PDF, and a pipe for the result. Each request runs in a fork of its own. So a crash
or a hang ends only that fork, and no result can depend on what PDFium has read before.
"""

import ctypes
import json
import math
import mmap
import os
import resource
import select
import signal
import socket
from contextlib import suppress
from typing import IO, Any

import pypdfium2
from PIL import JpegImagePlugin  # noqa: F401  Imported once, and not in each fork.

# As A4 at 144 dots an inch. Every page gets this area, since a scanner may declare any size for its pages.
_PIXELS, _MAX_SIDE, _JPEG_QUALITY = 2_000_000, 8192, 90
# The limit is in processor time, which a busy machine does not use up. The clock only ends a fork that is stuck idle.
_CLOCK_FACTOR = 20


def _set_deadline(seconds: float) -> None:
    """Neither signal has a handler, so either ends the process, even inside PDFium."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_REAL, _CLOCK_FACTOR * seconds)


def _open(descriptor: int, limits: dict[str, Any]) -> Any:
    """The PDF in a file. Forks share the file's offset, so it is mapped and not read."""
    size = os.fstat(descriptor).st_size
    with suppress(ValueError, OSError):  # A lower limit is in force, or the system has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (limits["memory"] + size,) * 2)
    if not size:
        return pypdfium2.PdfDocument(b"")
    return pypdfium2.PdfDocument((ctypes.c_ubyte * size).from_buffer(mmap.mmap(descriptor, 0, mmap.MAP_PRIVATE)))


def _texts(pdf: Any, limits: dict[str, Any]) -> dict[str, Any]:
    if len(pdf) > limits["pages"]:
        return {"exceeds": "pages"}
    _set_deadline(limits["seconds"] + len(pdf) * limits["seconds_per_page"])
    texts, characters = [], 0
    for page in pdf:
        texts.append(page.get_textpage().get_text_bounded().replace("\r\n", "\n"))
        page.close()
        if (characters := characters + len(texts[-1])) > limits["characters"]:
            return {"exceeds": "characters"}
    return {"texts": texts}


def _draw(pdf: Any, index: int, limits: dict[str, Any], output: IO[bytes]) -> None:
    pdf.init_forms()  # Or what was typed into a form would be left out.
    width, height = (page := pdf[index]).get_size()
    images = page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE])
    if any(math.prod(image.get_px_size()) > limits["pixels"] for image in images):
        raise MemoryError  # PDFium would leave out an image that it has no room for, and report nothing.
    scale = min(math.sqrt(_PIXELS / (width * height)), _MAX_SIDE / max(width, height))
    page.render(scale).to_pil().save(output, "JPEG", quality=_JPEG_QUALITY)


def _answer(request: dict[str, Any], pdf: int, output: IO[bytes]) -> None:
    """Write the picture of the requested page, or without one the texts of all pages as JSON."""
    limits = request["limits"]
    _set_deadline(limits["seconds"])
    if request["page"] is not None:
        _draw(_open(pdf, limits), request["page"], limits, output)
        return
    try:
        reply = _texts(_open(pdf, limits), limits)
    except pypdfium2.PdfiumError as error:
        reply = {"error": str(error).rstrip(".")}
    output.write(json.dumps(reply, ensure_ascii=False).encode())


def _serve(channel: socket.socket) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core file would hold the document.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    while (received := socket.recv_fds(channel, 4096, 2))[0]:
        request, (pdf, pipe) = json.loads(received[0]), received[1]
        ended, running = os.pipe()
        if not (fork := os.fork()):
            try:
                with os.fdopen(pipe, "wb") as output:
                    _answer(request, pdf, output)
                os._exit(0)
            finally:
                os._exit(1)
        for descriptor in (pdf, pipe, running):
            os.close(descriptor)
        if channel.fileno() in select.select([channel.fileno(), ended], [], [])[0]:  # The job has gone.
            os.kill(fork, signal.SIGKILL)
        os.close(ended)
        channel.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]))


if __name__ == "__main__":
    _serve(socket.socket(fileno=0))
