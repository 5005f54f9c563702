"""Four workers under one rate limit, as a server on loopback sees them. This mostly sleeps."""

import argparse
import json
import subprocess
import sys
import tempfile
import threading
import time
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from benchmarks.harness import verdict, write_job

_LIMIT, _WORKERS, _TOLERANCE = 600, 4, 0.05
_USAGE = {"prompt_tokens": 20, "completion_tokens": 5}
_REPLY = json.dumps({"choices": [{"message": {"content": "yes"}, "finish_reason": "stop"}], "usage": _USAGE}).encode()


@contextmanager
def counting_server(times: list[float]) -> Iterator[str]:
    """Yields the URL of a server that answers in half a second, and adds the time of each request to `times`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response_only(404)
            self.end_headers()

        def do_POST(self) -> None:
            times.append(time.monotonic())
            self.rfile.read(int(self.headers["Content-Length"]))
            time.sleep(0.5)
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(_REPLY)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def paced(name: str, limit: dict[str, int], arguments: list[list[str]], rows: int) -> bool:
    """Run one command for each list of `arguments` at once, under a `limit` that comes to 600 requests a minute."""
    times: list[float] = []
    with counting_server(times) as url, tempfile.TemporaryDirectory() as scratch:
        hardware = {"backend": "server", "server": {"urls": [url]} | limit}
        job = {"model": {"uri": "any"}, "hardware": hardware, "sampling": {"max_new_tokens": 16}}
        job["output"] = {"uri": "out", "rows_per_part": rows // 8}
        command = write_job(scratch, [{"prompt": f"Is {number} even?"} for number in range(rows)], job)
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        processes = [subprocess.Popen([*command, *more], **quiet) for more in arguments]  # type: ignore[call-overload]
        statuses = [process.wait() for process in processes]
    times.sort()
    busiest = max(bisect_left(times, start + 60) - at for at, start in enumerate(times))
    overall = 60 * (len(times) - 1) / (times[-1] - times[0])
    summary = f"{busiest} requests in the busiest minute, and {overall:.0f} a minute from the first to the last"
    is_kept = overall >= _LIMIT * (1 - _TOLERANCE)
    return verdict(name, summary, is_kept, busiest <= _LIMIT and len(times) == rows and not any(statuses))


def main() -> None:
    shards = [["--shard", f"{index}/{_WORKERS}"] for index in range(_WORKERS)]
    replicas = [[f"hardware.data_parallel={_WORKERS}"]]
    contests = {
        "shards": ({"requests_per_minute": _LIMIT}, shards),
        "replicas": ({"requests_per_minute": _LIMIT}, replicas),
        "tokens": ({"tokens_per_minute": _LIMIT * sum(_USAGE.values())}, replicas),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1200)
    parser.add_argument("--only", nargs="+", choices=contests)
    arguments = parser.parse_args()
    results = [paced(name, *contests[name], arguments.rows) for name in arguments.only or contests]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
