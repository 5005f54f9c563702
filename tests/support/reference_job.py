"""A digest of one whole job on a real model at its defaults, which every processor must give.

python -m tests.support.reference_job FOLDER
"""

import hashlib
import json
import sys
from pathlib import Path

from rowmill.runner import run_job

QUESTIONS = ["Why is the sky blue?", "What is 17 times 23?", "Name a river, a mill and a kind of grain. " * 5]


def job_digest(folder):
    rows = Path(folder, "rows.jsonl")
    rows.write_text("".join(json.dumps({"prompt": question}) + "\n" for question in QUESTIONS))
    job = {
        "input": {"uri": str(rows)},
        "model": {"uri": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "sampling": {"max_new_tokens": 8, "n": 2, "temperature": 0.8, "top_p": 0.9, "logprobs": True},
        "hardware": {"accelerator": "cpu"},
        "output": {"uri": str(Path(folder, "out"))},
    }
    table = run_job(job).table().select(["out_text", "out_token_ids", "out_token_logprobs", "out_logprob"])
    return hashlib.sha256(json.dumps(table.to_pylist()).encode()).hexdigest()[:16]


if __name__ == "__main__":
    print(job_digest(sys.argv[1]))
