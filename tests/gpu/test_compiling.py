"""The kernels compile for GPUs that are not here. With ROWMILL_TEST_EVERY_VARIANT, each tile under each epilogue."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.compiling import SHARED_MEMORY

EVERY = bool(os.environ.get("ROWMILL_TEST_EVERY_VARIANT"))
KERNELS = {
    "_multiply",
    "_attend_tall",
    "_attend_short",
    "_embed",
    "_select",
    "_normalize",
    "_angles",
    "_rotate_and_store",
    "_copy",
}
KERNELS |= {
    "_route",
    "_group",
    "_add_weighted",
    "_convolve",
    "_remember",
    "_recur",
    "_add_virtual_embeddings",
    "_normalize_runs",
}
KERNELS |= {"adjust", "_pool", "find_floors", "choose", "score", "likeliest"}
TARGETS = (
    [(c, t) for c in SHARED_MEMORY for t in ("bfloat16", "float16")] if EVERY else [(80, "float16"), (90, "bfloat16")]
)


def compiled_kernels(tmp_path, capability, dtype, scope):
    """The names of the kernels, after checking that each variant fits that GPU."""
    done = subprocess.run(
        [sys.executable, "-m", "tests.gpu.compiling", str(capability), dtype, scope],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    variants = [json.loads(line) for line in done.stdout.splitlines()]
    assert [each for each in variants if each["shared"] > SHARED_MEMORY[capability]] == []
    # Sine and cosine keep a small table on the stack. In any other kernel it would be spilled registers.
    assert [each for each in variants if each["stack"] > (32 if each["kernel"] == "_angles" else 0)] == []
    # A product's bits may follow its instruction, so that must not follow the tile.
    instructions = {tuple(each["tensor cores"]) for each in variants if each["kernel"] == "_multiply"}
    assert instructions == {({90: "wgmma.mma_async", 100: "tcgen05.mma"}.get(capability, "mma.sync"),)}
    return {each["kernel"] for each in variants}


def test_a_product_compiles_and_fits(tmp_path):
    assert compiled_kernels(tmp_path, 90, "bfloat16", "one") == {"_multiply"}


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "dtype"), TARGETS)
def test_each_variant_compiles_and_fits(tmp_path, capability, dtype):
    names = compiled_kernels(tmp_path, capability, dtype, "every" if EVERY else "each")
    assert names == KERNELS | ({"_quantize"} if capability >= 89 else set())
