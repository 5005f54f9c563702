import os
import subprocess
import sys

import pytest

from rowmill.backends.engine.decoder import PackedDecoder
from rowmill.backends.kernels.cpu.attention import attend, plan_tiles
from rowmill.backends.kernels.cpu.kernels import CpuKernels
from rowmill.backends.kernels.cpu.precompile import compile_attention
from rowmill.backends.model.decoders.random_weights import RandomWeights
from rowmill.backends.torch.verdicts import TYPICAL, miniature
from rowmill.backends.types.weight_format import WeightFormat

FIRST_JOB = """
from rowmill.backends.engine.decoder import PackedDecoder
from rowmill.backends.kernels.cpu import attention, kernels, linear, outputs, sampler
from rowmill.backends.kernels.cpu import precompile
from rowmill.backends.model.decoders.random_weights import RandomWeights
from rowmill.backends.torch.verdicts import TYPICAL, miniature
from rowmill.backends.types.weight_format import WeightFormat

with precompile.precompiling("generate", samples=False, weights=WeightFormat.INT16, threads=3):
    pass
decoder = PackedDecoder(RandomWeights(miniature(TYPICAL), "float32"), kernels.CpuKernels(WeightFormat.INT16))
decoder.forward_single([0, 1, 2], 2)
outputs.compile_sampler("generate", samples=False)
for each in (attention.attend, attention.plan_tiles, sampler._draw_all, linear._multiply):
    print(each.__name__, len(each.stats.cache_hits), len(each.stats.cache_misses))
"""


@pytest.mark.slow
def test_a_first_job_takes_what_the_other_process_compiled(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", FIRST_JOB], env=environment, capture_output=True, text=True)
    loaded = ["attend 1 0", "plan_tiles 1 0", "_draw_all 1 0"]
    assert done.stdout.splitlines() == [*loaded, "_multiply 0 1"], done.stderr
    assert "Compiling the kernels of linear" in done.stderr


@pytest.mark.parametrize("weights", [WeightFormat.FLOAT, WeightFormat.INT16])
def test_precompiling_takes_the_signatures_of_a_real_step(weights):
    PackedDecoder(RandomWeights(miniature(TYPICAL), "float32"), CpuKernels(weights)).forward_single([0, 1, 2], 2)
    signatures = attend.signatures, plan_tiles.signatures
    compile_attention(weights)
    assert (attend.signatures, plan_tiles.signatures) == signatures
