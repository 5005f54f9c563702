"""A kill or an error at every storage call in turn, the parent's and the workers'."""

import errno
import io
import random
import threading
from contextlib import suppress
from itertools import count

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from benchmarks.echo_worker import EchoBackend
from rowmill.runner import run_job
from rowmill.runner.execute import EXECUTORS
from rowmill.runner.output import folder as folder_module
from rowmill.schemas import RunError, load_job
from tests.support import mill as mill_module
from tests.support.thread_workers import ThreadExecutor

CALLS = ("info", "find", "cat_file", "pipe_file", "rm_file", "makedirs")
OLD, NEW = ([{"ids": [7, n]} for n in range(start, 7)] for start in (1, 0))


class Bucket(MemoryFileSystem):
    """An object store: an upload lands whole or not at all."""

    protocol = ("bucket", "s3a")

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("bucket://"))


class Killed(BaseException):
    pass


class WorkerKilled(BaseException):
    """All other processes live on."""


class UnavailableError(Exception):
    """Like gcsfs's, it is no OSError."""

    code = 503


class Saboteur:
    """Fails the call numbered `at`, before or after it takes effect. A kill or a full disk fails the later ones too."""

    def __init__(self, at, error, after):
        self._at, self._error, self._after = at, error, after
        self._calls, self._inside, self.fired = count(), threading.local(), False

    def wrap(self, name, call):
        def sabotaged(*arguments, **options):
            if getattr(self._inside, "call", False) or not any("/out" in str(each) for each in arguments[:2]):
                return call(*arguments, **options)
            if isinstance(self._error, WorkerKilled) and threading.current_thread() is threading.main_thread():
                return call(*arguments, **options)
            number, full = next(self._calls), getattr(self._error, "errno", None) == errno.ENOSPC
            lasting = isinstance(self._error, Killed) or (full and name == "pipe_file")
            hit = number == self._at or (self.fired and lasting)
            self._inside.call = True
            try:
                if not hit:
                    return call(*arguments, **options)
                if name == "pipe_file" and isinstance(arguments[0], LocalFileSystem):
                    arguments = (*arguments[:2], arguments[2][:99])
                with suppress(OSError):
                    if self._after and not self.fired:
                        call(*arguments, **options)
                self.fired = True
                raise self._error
            finally:
                self._inside.call = False

        return sabotaged


def parts_in(filesystem, out):
    """What a reader meets, which fails on a partial file."""
    return [pq.read_table(io.BytesIO(filesystem.cat_file(path))) for path in sorted(filesystem.find(f"{out}/data"))]


FAULTS = [("nothing", "kill"), ("a table", "kill"), ("a table", "error")]


@pytest.mark.parametrize(
    ("kind", "workers", "before", "fault"),
    [
        *((kind, 0, *case) for kind in (LocalFileSystem, Bucket) for case in FAULTS),
        (Bucket, 2, "a table", "error"),
        (LocalFileSystem, 2, "a table", "lost worker"),
    ],
)
def test_no_row_is_lost_or_doubled(mill, zoo, monkeypatch, kind, workers, before, fault):
    if workers:
        monkeypatch.setitem(EXECUTORS, "local", ThreadExecutor)
    fsspec.register_implementation("bucket", Bucket)
    monkeypatch.setattr(mill_module, "open_backend", lambda *_: EchoBackend())
    filesystem, out, generator = kind(), f"{mill.folder}/out", random.Random(0)
    filesystem.makedirs(str(mill.folder), exist_ok=True)
    filesystem.pipe_file(f"{mill.folder}/marker", b"")
    settings = {"prompt": {"tokens_column": "ids"}, "model": {"uri": str(zoo.folder("llama", tokenizer=False))}}
    uri = out if kind is LocalFileSystem else f"bucket://{out[1:]}"
    if kind is Bucket:
        monkeypatch.setattr(folder_module.OutputFolder, "_lacks_bucket", lambda self: False)
    settings["output"] = {"uri": uri, "rows_per_part": 3}
    settings["hardware"] = {"data_parallel": workers or 1}
    if before != "nothing":
        run_job(mill.job(OLD, **settings))
    start = {path: filesystem.cat_file(path) for path in filesystem.find(out)}
    job = load_job(mill.job(NEW, **settings))
    for at in count():
        with suppress(FileNotFoundError):
            filesystem.rm(out, recursive=True)
        for path, data in start.items():
            filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
            filesystem.pipe_file(path, data)
        errors = [UnavailableError(), ConnectionResetError(), OSError(errno.ENOSPC, "No space left on device")]
        error = {"kill": Killed(), "lost worker": WorkerKilled()}.get(fault) or generator.choice(errors)
        saboteur = Saboteur(at, error, generator.random() < 0.5)
        with monkeypatch.context() as patch:
            for name in CALLS:
                patch.setattr(kind, name, saboteur.wrap(name, getattr(kind, name)))
            patch.setattr(folder_module, "_sync", saboteur.wrap("sync", lambda *_, **__: None))
            try:
                run_job(job)
            except (Killed, RunError):
                assert error not in errors[:2], "a passing fault must be retried"
                assert fault != "lost worker", "another must take over"
        if not saboteur.fired:
            break
        found = [ids for part in parts_in(filesystem, out) for ids in part["out_token_ids"].to_pylist()]
        if filesystem.exists(f"{out}/_SUCCESS"):
            assert found in ([row["ids"] for row in rows] for rows in (OLD, NEW))
        computed = run_job(job).rows_computed
        assert pa.concat_tables(parts_in(filesystem, out))["out_token_ids"].to_pylist() == [row["ids"] for row in NEW]
        assert computed <= (len(NEW) - len(found) if before == "nothing" else 1)
    assert at > 30


def test_a_full_disk_is_named(mill, monkeypatch, log):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(LocalFileSystem, "pipe_file", full)
    with pytest.raises(RunError, match=r"No space left on device.*make room"):
        mill.run(["a"])
    assert any('failed with "No space left on device"' in line for line in log)
