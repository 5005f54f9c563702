"""One task of lm-evaluation-harness on one of its models. The time is the harness's whole evaluation."""

import json
import os
import sys
import time
from pathlib import Path


def main() -> None:
    work = json.loads(Path(sys.argv[1]).read_text())
    os.environ |= {"HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    from lm_eval import evaluator, tasks
    from lm_eval.api.instance import Instance
    from lm_eval.api.registry import get_model

    import rowmill.runner.lm_eval  # noqa: F401  Registers its model.

    model = get_model(work["model"])(work["pretrained"], dtype="float32", device="cpu", batch_size=work["batch_size"])
    # rowmill loads the model at its first request.
    model.loglikelihood([Instance("loglikelihood", {}, ("Hello", " there"), 0)])
    loaded = tasks.TaskManager(include_defaults=False).load([work["task"]])
    for task in loaded["tasks"].values():
        task.set_fewshot_seed(0)
    started = time.perf_counter()
    found = evaluator.evaluate(model, loaded, limit=work["limit"], bootstrap_iters=0, log_samples=True)
    seconds, name = time.perf_counter() - started, work["task"]["task"]
    scores = {key: value for key, value in found["results"][name].items() if "," in key and "stderr" not in key}
    replies = (sample["resps"][0][0] for sample in found["samples"][name])
    answers = [each if isinstance(each, str) else bool(each[1]) for each in replies]
    print(json.dumps({"inference_seconds": seconds, "scores": scores, "answers": answers}))


if __name__ == "__main__":
    main()
