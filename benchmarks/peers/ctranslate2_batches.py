"""CTranslate2's generator, with each common prefix as a cached static prompt."""

import json
import os
from pathlib import Path

import ctranslate2

from benchmarks.peers.work import Tokens, Work


def main() -> None:
    work = Work.from_arguments()
    replicas, size = work.settings["replicas"], work.settings["rows"]
    threads = max(1, (os.cpu_count() or 1) // replicas)
    generator = ctranslate2.Generator(work.model, compute_type="float32", inter_threads=replicas, intra_threads=threads)
    words = json.loads(Path(work.model, "vocabulary.json").read_bytes())
    options = {"include_prompt_in_result": False, "return_end_token": True, "asynchronous": True}
    options["end_token"] = [] if work.eos is None else [work.eos]
    if work.temperature:
        options |= {"sampling_topk": 0, "sampling_topp": work.top_p, "sampling_temperature": work.temperature}
        options["num_hypotheses"] = work.n

    def generate() -> list[Tokens]:
        pending = {}
        for prefix, rows in work.families(16):
            # A batch has one length limit, and forces the longer prompts' last tokens one at a time.
            rows.sort(key=lambda row: (work.lengths[row], len(work.prompts[row])))
            for start in range(0, len(rows), size):
                batch = rows[start : start + size]
                tails = [[words[token] for token in work.prompts[row][len(prefix) :]] for row in batch]
                results = generator.generate_batch(
                    tails,
                    static_prompt=[words[token] for token in prefix],
                    max_length=max(work.lengths[row] for row in batch),
                    **options,
                )
                pending |= zip(batch, results, strict=True)
        return [tokens for row in sorted(pending) for tokens in pending[row].result().sequences_ids]

    generator.generate_batch([words[9:49]] * 4, max_length=4, include_prompt_in_result=False)
    work.time(generate)


if __name__ == "__main__":
    main()
