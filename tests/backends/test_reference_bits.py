"""Every processor gives these bits. A change that moves them raises KERNEL_VERSIONS."""

import json
import os
import platform
import subprocess
import sys

import pytest

from rowmill.backends.kernels.cpu.tiles import FEATURES
from tests.support.reference_bits import digest_of

BITS = {
    "int8": "2d1ced2e203e0d95",
    "float32": "8064d0ef475de69d",
    "attention": "8ab4a2a0c981deaf",
    "norms": "94cf22d8c8c1a721",
}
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


@pytest.mark.skipif(platform.machine() != "x86_64", reason="they are instruction sets of x86")
@pytest.mark.parametrize("features", NARROWER.values(), ids=NARROWER)
def test_so_does_each_of_its_instruction_sets_in_int8(tmp_path, features):
    if not set(features.split(",")) <= set(FEATURES.split(",")):
        pytest.skip("this processor lacks it")
    forced = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.support.reference_bits", "int8"]
    done = subprocess.run(command, env=os.environ | forced, capture_output=True, text=True)
    assert json.loads(done.stdout or "{}") == {"int8": BITS["int8"]}, done.stderr[-2000:]
