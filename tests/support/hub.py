"""A stand-in for the Hugging Face hub on loopback: the routes and error headers that `HfFileSystem` relies on."""

import hashlib
import http.server
import json
import re
from contextlib import contextmanager
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from huggingface_hub import close_session, get_session

from tests.support.servers import web_server

_API = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)(?:/(.*))?)?")
_FILE = re.compile(r"/datasets/([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)")


class Hub:
    """One repository of a data set, `org/tickets`. With a `token`, it is private."""

    def __init__(self):
        self.commits, self.refs, self.requests, self.bytes_sent = {}, {}, [], 0
        self.token, self.is_gated, self.is_down, self.endpoint = None, False, False, ""

    def commit(self, files, ref="main"):
        """Commit these files on top of `main`, point `ref` at the commit, and return its id."""
        sha = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[sha], self.refs[ref] = self.commits.get(self.refs.get("main"), {}) | files, sha
        return sha

    def answer(self, target, headers, form):
        """The status, the headers and the body."""
        url = urlsplit(target)
        self.requests.append(unquote(url.path))
        if self.is_down:
            return 503, {}, b""
        match = _API.fullmatch(url.path) or _FILE.fullmatch(url.path)
        repository, route, revision, path = (unquote(part or "") for part in match.groups())
        if repository != "org/tickets" or (self.token and headers.get("Authorization") != f"Bearer {self.token}"):
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if (files := self.commits.get(sha := self.refs.get(revision or "main", revision))) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if route == "resolve":
            if self.is_gated:
                return 403, {"X-Error-Code": "GatedRepo"}, b""
            start, _, end = headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
            body = files[path][int(start) : int(end) + 1 if end else None]
            self.bytes_sent += len(body)
            return 206 if "Range" in headers else 200, {}, body
        if route == "paths-info":
            return 200, {}, json.dumps([one for one in _tree(files, "", True) if one["path"] in form["paths"]]).encode()
        if route != "tree":
            return 200, {}, json.dumps({"id": repository, "sha": sha}).encode()
        is_recursive = parse_qs(url.query).get("recursive", [""])[0].lower() == "true"
        if not (entries := _tree(files, f"{path}/".lstrip("/"), is_recursive)):
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        return 200, {}, json.dumps(entries).encode()


def _tree(files, prefix, is_recursive):
    entries = {}
    for name, data in files.items():
        parts = name.removeprefix(prefix).split("/") if name.startswith(prefix) else []
        for depth in range(1, len(parts) + 1 if is_recursive else min(2, len(parts) + 1)):
            path, kind = prefix + "/".join(parts[:depth]), "file" if depth == len(parts) else "directory"
            entries[path] = {"type": kind, "path": path, "oid": hashlib.sha1(data).hexdigest(), "size": len(data)}
    return list(entries.values())


@contextmanager
def serving_hub():
    hub = Hub()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
            status, headers, body = hub.answer(self.path, self.headers, form)
            self.send_response_only(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

    def refuse_other_hosts(request):
        if not str(request.url).startswith(f"{hub.endpoint}/"):
            pytest.fail(f"{request.url} is not the stand-in's")

    with web_server(Handler) as port:
        hub.endpoint = f"http://127.0.0.1:{port}"
        get_session().event_hooks["request"].append(refuse_other_hosts)
        try:
            yield hub
        finally:
            close_session()
