"""Storage servers on loopback. Each yields a bucket's URI and the storage options that reach it."""

import base64
import http.client
import http.server
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import fsspec
import psutil

from tests.support.processes import wait_until

SECRET = "hunter2-secret-key"
_AZURE_KEY = base64.b64encode(SECRET.encode()).decode()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _succeeds(call):
    with suppress(Exception):
        call()
        return True
    return False


@contextmanager
def serving(command, port, **options):
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options
    ) as process:
        try:
            wait_until(
                lambda: (
                    process.poll() is not None
                    or _succeeds(lambda: socket.create_connection(("127.0.0.1", port)).close())
                )
            )
            assert process.poll() is None, f"{command[0]} ended"
            yield
        finally:
            # Ollama runs its model in a process of its own, which would outlive the server.
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ():
                    child.kill()
            process.kill()


def _bucket(protocol, options):
    filesystem = fsspec.filesystem(protocol, **options)
    filesystem.mkdir("mill")
    wait_until(lambda: _succeeds(lambda: filesystem.pipe_file("mill/ready", b"x")))
    return f"{protocol}://mill", options


def s3_options(port):
    endpoint = {"endpoint_url": f"http://127.0.0.1:{port}", "client_kwargs": {"region_name": "eu-west-1"}}
    return {"key": "test-key-id", "secret": SECRET, **endpoint}


@contextmanager
def moto(folder, port=None):
    port = port or free_port()
    with serving([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port], port):
        yield _bucket("s3", s3_options(port))


@contextmanager
def seaweedfs(folder):
    (folder / "s3.json").write_text(
        '{"identities": [{"name": "test", "actions": ["Admin"], '
        f'"credentials": [{{"accessKey": "test-key-id", "secretKey": "{SECRET}"}}]}}]}}'
    )
    ports = {
        f"{name}.port{kind}": free_port() for name in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    command = ["weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", "-s3.port.iceberg=0"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", f"-s3.config={folder}/s3.json"]
    with serving([*command, *(f"-{name}={port}" for name, port in ports.items())], ports["s3.port"], cwd=folder):
        yield _bucket("s3", s3_options(ports["s3.port"]))


@contextmanager
def azurite(folder):
    port = free_port()
    command = [
        "env",
        f"AZURITE_ACCOUNTS=tests:{_AZURE_KEY}",
        "azurite-blob",
        "--blobHost",
        "127.0.0.1",
        "--blobPort",
        port,
    ]
    with serving([*command, "--inMemoryPersistence", "--skipApiVersionCheck", "--disableTelemetry"], port, cwd=folder):
        account = f"AccountName=tests;AccountKey={_AZURE_KEY};BlobEndpoint=http://127.0.0.1:{port}/tests"
        yield _bucket("az", {"connection_string": f"DefaultEndpointsProtocol=http;{account}"})


@contextmanager
def gcs_emulator(folder):
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "gcp_storage_emulator",
        "start",
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--in-memory",
    ]
    with serving(command, port, cwd=folder):
        yield _bucket("gs", {"token": "anon", "project": "tests", "endpoint_url": f"http://127.0.0.1:{port}"})


@contextmanager
def web_server(handler):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    try:
        yield server.server_port
    finally:
        server.shutdown()
        server.server_close()


def proxy_to(endpoint, fault):
    """A handler that passes requests on. `fault(method, path)` may give a status instead, or "cut"."""

    class Proxy(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def relay(self):
            self.close_connection = True
            body, outcome = self.rfile.read(int(self.headers.get("Content-Length", 0))), fault(self.command, self.path)
            if isinstance(outcome, int):
                code = "AccessDenied" if outcome == 403 else "ServiceUnavailable"
                status, data = outcome, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
                headers = [("Content-Length", len(data)), ("Connection", "close")]
            else:
                upstream = http.client.HTTPConnection(endpoint.removeprefix("http://"))
                upstream.request(
                    self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"}
                )
                with upstream.getresponse() as reply:
                    status, headers, data = reply.status, reply.getheaders(), reply.read()
                upstream.close()
            if outcome == "cut" and not data:
                return
            self.send_response_only(status)
            for name, value in headers:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else data[: len(data) // 2] if outcome == "cut" else data)

        do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = relay

    return Proxy
