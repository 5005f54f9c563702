"""Builds the kit: rowmill as a wheel, the wheels that a GPU machine lacks, the tests, the benchmarks and `run.py`."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

NAME = "rowmill-gpu-kit"
MAX_BYTES = 60 << 20
_HERE, _ROOT = Path(__file__).parent, Path(__file__).parents[3]
_SOURCE = ("backends", "runner", "schemas", "jobs", "pyproject.toml", "README.md")
_CARRIED = ("benchmarks", "tests/conftest.py", "tests/gpu", "tests/support", "pyproject.toml")
# pip matches each version of glibc exactly.
_PLATFORMS = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 36))]


def build(folder: Path, python: str, processor: str) -> Path:
    """Returns the archive, for that version of Python on that kind of processor."""
    with tempfile.TemporaryDirectory() as scratch:
        kit, source = Path(scratch, NAME), Path(scratch, "source")
        _copy(_CARRIED, kit)
        shutil.copy(_HERE / "run.py", kit)
        # Built from a copy, since setuptools would leave its files in the checkout, and pack stale ones from there.
        _copy(_SOURCE, source)
        _pip("wheel", "--no-build-isolation", "--wheel-dir", str(kit / "wheels"), str(source))
        names = [line for line in (_HERE / "wheels.txt").read_text().splitlines() if not line.startswith("#")]
        target = ["--python-version", python, *(f"--platform={each}_{processor}" for each in _PLATFORMS)]
        pinned = (f"{name}=={version(name)}" for name in names)
        _pip("download", "--only-binary=:all:", *target, "--dest", str(kit / "wheels"), *pinned)
        described = subprocess.run(
            ["git", "describe", "--always", "--dirty"], cwd=_ROOT, capture_output=True, text=True
        )
        (kit / "built.txt").write_text(f"{python} {processor} {described.stdout.strip() or 'unknown'}\n")
        return Path(shutil.make_archive(str(folder.resolve() / NAME), "gztar", scratch, NAME))


def _copy(names: tuple[str, ...], target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if (_ROOT / name).is_dir():
            shutil.copytree(_ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__", "out"))
        else:
            shutil.copy(_ROOT / name, target / name)


def _pip(command: str, *arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "pip", command, "--quiet", "--no-deps", *arguments], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="the version on the GPU machine")
    parser.add_argument("--processor", choices=["x86_64", "aarch64"], default="x86_64")
    parser.add_argument("--folder", type=Path, default=_ROOT / "build")
    arguments = parser.parse_args()
    archive = build(arguments.folder, arguments.python, arguments.processor)
    print(f"{archive}: {archive.stat().st_size / 2**20:.1f} MiB")
    print(f"On the GPU machine: tar xf {archive.name} && python3 {NAME}/run.py")
    if archive.stat().st_size > MAX_BYTES:
        sys.exit(f"That is over {MAX_BYTES >> 20} MiB. Take something out of {_HERE / 'wheels.txt'}.")


if __name__ == "__main__":
    main()
