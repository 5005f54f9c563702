"""Log-likelihoods from lm-evaluation-harness. Takes a JSON file of requests, prints them with the seconds."""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from lm_eval.models.huggingface import HFLM
from transformers import AutoModelForCausalLM


def main() -> None:
    work = json.loads(Path(sys.argv[1]).read_text())
    model = AutoModelForCausalLM.from_pretrained(work["model"], dtype=torch.float32)
    harness = HFLM(pretrained=model, tokenizer=work["model"], batch_size=work["batch_size"])
    requests = [SimpleNamespace(args=tuple(arguments)) for arguments in work["requests"]]
    started = time.perf_counter()
    if len(requests[0].args) == 1:
        logprobs = harness.loglikelihood_rolling(requests)
    else:
        logprobs = [logprob for logprob, _ in harness.loglikelihood(requests)]
    print(json.dumps({"inference_seconds": time.perf_counter() - started, "logprobs": logprobs}))


if __name__ == "__main__":
    main()
