"""Inference servers on loopback: a mock of OpenAI's and Anthropic's APIs, and three real ones."""

import http.server
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.servers import free_port, serving, web_server


@dataclass
class Mock:
    """Answers with the prompt in capitals. `fault(number, text)` may give a status, "silence", "half" or "junk",
    or a status with a reply."""

    fault: object = lambda number, text: None
    owner: str = "someone"
    retry_after: str = "0"
    url: str = ""
    # (time, text, body, Authorization) of each request
    seen: list = field(default_factory=list)
    # The path and the headers of each request
    headers: list = field(default_factory=list)
    location: str = ""
    in_flight: int = 0
    max_in_flight: int = 0

    @property
    def texts(self):
        return [text for _, text, _, _ in self.seen]


def anthropic_message(*blocks, reason="end_turn", **usage):
    """A status and a reply that Anthropic's SDK accepts as a message. A string stands for a block of text."""
    from anthropic.types import Message

    content = [{"type": "text", "text": block} if isinstance(block, str) else block for block in blocks]
    fields = {"id": "msg_1", "type": "message", "role": "assistant", "model": "their-model", "stop_reason": reason}
    counts = {"input_tokens": 10, "output_tokens": 2} | usage
    return 200, Message.model_validate(fields | {"content": content, "usage": counts}).to_dict(mode="json")


def _reply(path, text):
    if path.endswith("messages"):
        return anthropic_message(text.upper(), input_tokens=len(text))[1]
    usage = {"prompt_tokens": len(text), "completion_tokens": 2}
    if path.endswith("embeddings"):
        return {"data": [{"embedding": [len(text), 0.5, 1]}], "usage": usage}
    own = {"message": {"content": text.upper()}} if "chat" in path else {"text": text.upper()}
    return {"choices": [own | {"finish_reason": "stop"}], "usage": usage}


@contextmanager
def mock_server(**settings):
    mock, lock, ending = Mock(**settings), threading.Lock(), threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(200, {"data": [{"owned_by": mock.owner}]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            text = body.get("prompt") or body.get("input") or body["messages"][-1]["content"]
            with lock:
                mock.headers.append((self.path, dict(self.headers)))
                number = len(mock.seen)
                mock.seen.append((time.monotonic(), text, body, self.headers["Authorization"]))
                mock.in_flight += 1
                mock.max_in_flight = max(mock.max_in_flight, mock.in_flight)
            fault = mock.fault(number, text)
            with lock:
                mock.in_flight -= 1
            if fault == "silence":
                ending.wait()
            elif isinstance(fault, tuple):
                self.answer(*fault)
            elif isinstance(fault, int):
                self.answer(fault, {"error": {"message": f"no, {self.headers['Authorization']}"}})
            else:
                self.answer(200, {} if fault == "junk" else _reply(self.path, text), fault == "half")

        def answer(self, status, reply, half=False):
            data = json.dumps(reply).encode()
            with suppress(ConnectionError):
                self.send_response_only(status)
                self.send_header("Content-Length", len(data))
                self.send_header("Retry-After", mock.retry_after)
                self.send_header("Content-Type", "application/json")
                if mock.location:
                    self.send_header("Location", mock.location)
                self.end_headers()
                self.wfile.write(data[: len(data) // 2] if half else data)

    with web_server(Handler) as port:
        mock.url = f"http://127.0.0.1:{port}/v1"
        try:
            yield mock
        finally:
            ending.set()


@contextmanager
def transformers_serve(model):
    port = free_port()
    command = [Path(sys.executable).with_name("transformers"), "serve", model, "--host", "127.0.0.1", "--port", port]
    with serving([*command, "--device", "cpu", "--dtype", "float32"], port, env=os.environ | {"HF_HUB_OFFLINE": "1"}):
        yield f"http://127.0.0.1:{port}/v1"


@contextmanager
def llama_server(file, *options):
    port = free_port()
    with serving(
        ["llama-server", "--model", file, "--host", "127.0.0.1", "--port", port, "--parallel", 4, *options], port
    ):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def ollama(file, name, template):
    """`template` is in Ollama's own language."""
    port = free_port()
    own = {"HOME": str(file.parent), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    file.with_name("Modelfile").write_text(f'FROM ./{file.name}\nTEMPLATE """{template}"""\n')
    with serving(["ollama", "serve"], port, env=os.environ | own):
        subprocess.run(
            ["ollama", "create", name], cwd=file.parent, env=os.environ | own, check=True, capture_output=True
        )
        yield f"http://127.0.0.1:{port}/v1"


def served(*urls, **server):
    """The sections of a job that runs on these servers."""
    hardware = {
        "backend": "server",
        "accelerator": None,
        "threads": None,
        "server": {"urls": list(urls), "concurrency": 4} | server,
    }
    return {"hardware": hardware, "model": {"uri": "their-model"}}
