"""Every processor gives these bits. A change that moves them raises KERNEL_VERSIONS."""

import json
import os
import platform
import subprocess
import sys

import pytest

from rowmill.backends.kernels.cpu.disk_cache import kernel_cache_folder
from rowmill.backends.kernels.cpu.instructions import FEATURES
from tests.support.marks import slow_except
from tests.support.reference_bits import digest_of
from tests.support.reference_job import job_digest

BITS = {
    "int16": "70fa86f91bcf082d",
    "int8": "e1f930dfa6e11d1a",
    "int16 attention": "4e9b6e705e1b8022",
    "float32": "8064d0ef475de69d",
    "attention": "8ab4a2a0c981deaf",
    "norms": "94cf22d8c8c1a721",
}
JOB_BITS = "13a19d7beb531387"
AVX = "+avx,+fma"
NARROWER = {
    "plain": AVX,
    "avx2": f"{AVX},+avx2",
    "avxvnni": f"{AVX},+avx2,+avxvnni",
    "avx512": f"{AVX},+avx2,+avx512f,+avx512bw",
}


@pytest.mark.parametrize("name", BITS)
def test_this_processor_gives_the_reference_bits(name):
    assert digest_of(name) == BITS[name]


def test_this_processor_gives_a_whole_jobs_reference_bits(mill):
    assert job_digest(mill.folder) == JOB_BITS


def run_with(instruction_set, *arguments):
    features = NARROWER[instruction_set]
    if platform.machine() != "x86_64" or not set(features.split(",")) <= set(FEATURES):
        pytest.skip("this processor lacks it")
    # Inside the usual cache, these kernels last until their sources change.
    cache = str(kernel_cache_folder() / instruction_set)
    forced = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": cache}
    forced |= {"ATEN_CPU_CAPABILITY": "default", "NPY_DISABLE_CPU_FEATURES": "X86_V4"}
    done = subprocess.run([sys.executable, "-m", *arguments], env=os.environ | forced, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout.strip()


@pytest.mark.parametrize("instruction_set", slow_except(["avx2"], NARROWER))
def test_so_does_each_of_its_instruction_sets_in_integers(instruction_set):
    found = json.loads(run_with(instruction_set, "tests.support.reference_bits", "int16", "int8"))
    assert found == {name: BITS[name] for name in ("int16", "int8")}


@pytest.mark.slow
def test_so_does_a_whole_job_without_avx512(tmp_path):
    assert run_with("avx2", "tests.support.reference_job", str(tmp_path)) == JOB_BITS
