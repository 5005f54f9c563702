import pickle
import subprocess
import sys

import pyarrow as pa
import pytest

from rowmill.runner.execute import executor_of
from rowmill.runner.plan.binding import bind
from rowmill.runner.plan.model import ResolvedModel
from rowmill.schemas import load_job

ROWS = [{"prompt": f"Mühle {number} <|im_end|> 水車"} for number in range(120)]
SCRIPT = f"""
import pickle, sys
builder = pickle.load(sys.stdin.buffer)
rows = builder.prepare({ROWS!r}, range({len(ROWS)}))
builder.model.tokenizer.decode(rows[0].request.prompt)
print([list(row.request.prompt) for row in rows], "torch" in sys.modules)
"""


@pytest.mark.slow
def test_a_workers_copy_gives_the_same_prompts_without_importing_torch(mill):
    job = load_job(mill.job(ROWS, model={"uri": "HuggingFaceTB/SmolLM2-135M-Instruct"}))
    builder = ResolvedModel(bind(job, pa.schema({"prompt": pa.string()})), executor_of(job), None).request_builder
    prompts = [list(row.request.prompt) for row in builder.prepare(ROWS, range(len(ROWS)))]
    printed = subprocess.check_output([sys.executable, "-P", "-c", SCRIPT], input=pickle.dumps(builder))
    assert printed.decode() == f"{prompts} False\n"
