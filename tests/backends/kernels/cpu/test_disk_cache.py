"""The cache of compiled kernels, in real processes on a copy of the package, installed in an environment of its own."""

import os
import shutil
import subprocess
import venv
from pathlib import Path
from types import SimpleNamespace

import numba
import pytest

from rowmill.backends.kernels.cpu import disk_cache

HELPER = """
from rowmill.backends.kernels.cpu.compiling import subroutine

@subroutine
def helper(x):
    return x + 1
"""
PROBE = """
from rowmill.backends.kernels.cpu.compiling import kernel
from rowmill.backends.kernels.cpu.helper import helper

@kernel
def probe(x):
    return helper(x)
"""
CALL = """
import sys
from rowmill.backends.kernels.cpu.probe import probe
print(*(probe(eval(x)) for x in sys.argv[1:]), "compiled", len(probe.stats.cache_misses))
"""
# Without these capabilities, file modes bind root as they bind any owner.
OBEYS_MODES = ["setpriv", "--inh-caps=-all", "--bounding-set=-all"] if os.getuid() == 0 else []


class Image:
    """A container image in a folder: a Python environment, the package, and a home."""

    def __init__(self, folder):
        self.root, self.scratch = folder / "image", folder / "scratch"
        venv.create(self.root / "venv", symlinks=True)
        self.source = self.root / "code"
        shutil.copytree(Path(disk_cache.__file__).parent, self.kernels, ignore=shutil.ignore_patterns("__pycache__"))
        (self.source / "rowmill/__init__.py").touch()
        (self.kernels / "helper.py").write_text(HELPER)
        (self.kernels / "probe.py").write_text(PROBE)
        self.scratch.mkdir()

    @property
    def kernels(self):
        return self.source / "rowmill/backends/kernels/cpu"

    def call(self, *arguments, **variables):
        libraries = Path(numba.__file__).parents[1]
        environment = {"PATH": os.environ["PATH"], "PYTHONPATH": f"{self.source}{os.pathsep}{libraries}"}
        environment |= {"HOME": str(self.root / "home"), "TMPDIR": str(self.scratch), **variables}
        command = [*OBEYS_MODES, self.root / "venv/bin/python", "-P", "-c", CALL, *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def chmod(self, mode):
        subprocess.run(["chmod", "-R", mode, self.root], check=True)


@pytest.fixture
def image(tmp_path):
    image = Image(tmp_path)
    assert image.call("1") == "2 compiled 1"
    yield image
    image.chmod("u+w")


@pytest.fixture
def choose_folder(tmp_path, monkeypatch):
    """Runs the choice of a folder, with every location under `tmp_path`. A regular file there blocks a location."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setattr(disk_cache, "sysconfig", SimpleNamespace(get_path=lambda name: str(tmp_path / "site")))
    monkeypatch.setattr(disk_cache, "_SHARED_MEMORY", str(tmp_path / "shm"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    return disk_cache.kernel_cache_folder.__wrapped__


@pytest.mark.parametrize("variable", ["TMPDIR", pytest.param("NUMBA_CACHE_DIR", marks=pytest.mark.slow)])
def test_a_read_only_cache_is_used_and_missing_kernels_are_kept_elsewhere(image, variable):
    image.chmod("a-w")
    elsewhere = image.scratch / "elsewhere"
    elsewhere.mkdir()
    assert image.call("1", "0.5", **{variable: str(elsewhere)}) == "2 1.5 compiled 1"
    assert [len(list(folder.rglob("*.nbc"))) for folder in (image.root, elsewhere)] == [1, 2]


@pytest.mark.slow
def test_the_cache_follows_the_sources_content_and_neither_their_path_nor_the_users_cache(image):
    image.source = Path(shutil.copytree(image.source, image.root / "other", copy_function=shutil.copyfile))
    assert image.call("1", XDG_CACHE_HOME=str(image.scratch)) == "2 compiled 0"
    (image.kernels / "helper.py").write_text(HELPER.replace("x + 1", "x + 100"))
    assert image.call("1") == "101 compiled 1"


def test_each_location_is_tried_in_turn(choose_folder, tmp_path, log):
    for name in ("site", "home", "tmp", "shm"):
        (tmp_path / name).mkdir()
    for name in ("site", "home", "tmp", "shm"):
        assert choose_folder().is_relative_to(tmp_path / name)
        shutil.rmtree(tmp_path / name)
        (tmp_path / name).touch()
    assert choose_folder() is None
    assert "Set NUMBA_CACHE_DIR" in log[-1]


def test_a_temporary_folder_that_others_can_write_to_is_not_used(choose_folder, tmp_path):
    for name in ("site", "home"):
        (tmp_path / name).touch()
    (tmp_path / "tmp").mkdir()
    choose_folder().parent.chmod(0o777)
    assert choose_folder() is None


def test_only_the_latest_versions_are_kept(choose_folder, monkeypatch):
    folders = []
    for version in range(disk_cache.MAX_VERSIONS + 2):
        monkeypatch.setattr(disk_cache, "_source_digest", lambda version=version: str(version))
        folders.append(choose_folder())
        os.utime(folders[-1], (version, version))
    assert [folder.exists() for folder in folders] == [False] * 2 + [True] * disk_cache.MAX_VERSIONS


def test_other_code_keeps_its_own_numba_settings(monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_LOCATOR_CLASSES", "UserWideCacheLocator")
    with disk_cache.using_kernel_cache():
        assert numba.config.CACHE_LOCATOR_CLASSES.endswith("KernelLocator")
    assert numba.config.CACHE_LOCATOR_CLASSES == "UserWideCacheLocator"
