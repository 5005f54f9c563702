"""OpenVINO GenAI's continuous batching. It chooses its own precision, unless the settings name one."""

import numpy as np
import openvino
import openvino_genai

from benchmarks.peers.work import Tokens, Work

# Its cache shares blocks of this many tokens. Primed with part of one, it gave wrong tokens (version 2026.4).
_BLOCK = 32


def main() -> None:
    work, scheduler = Work.from_arguments(), openvino_genai.SchedulerConfig()
    scheduler.cache_size, scheduler.enable_prefix_caching = 2, True
    scheduler.max_num_batched_tokens = work.settings["tokens"]
    folder = f"{work.model}/{work.settings['weights']}"
    pipeline = openvino_genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", work.settings.get("precision", {}))

    def run(prompts: list[Tokens], lengths: list[int], n: int = 1) -> list[Tokens]:
        options = {"ignore_eos": True} if work.eos is None else {"stop_token_ids": {work.eos}}
        if work.temperature:
            options |= {"do_sample": True, "temperature": work.temperature, "top_p": work.top_p}
        configs = [
            openvino_genai.GenerationConfig(max_new_tokens=length, num_return_sequences=n, **options)
            for length in lengths
        ]
        results = pipeline.generate([openvino.Tensor(np.array([prompt])) for prompt in prompts], configs)
        return [tokens for result in results for tokens in result.m_generation_ids]

    def generate() -> list[Tokens]:
        # Rows that start together would each compute their common prefix.
        if shared := [prefix for prefix, rows in work.families(_BLOCK) if len(rows) > 1]:
            run([prefix[: len(prefix) // _BLOCK * _BLOCK] for prefix in shared], [1] * len(shared))
        return run(work.prompts, work.lengths, work.n)

    run([[9] * 40] * 4, [4] * 4)
    work.time(generate)


if __name__ == "__main__":
    main()
