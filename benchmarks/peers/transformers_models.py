"""transformers: `generate` on left-padded batches, or the continuous batching behind `generate_batch`."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from benchmarks.peers.work import Tokens, Work


def padded(model: Any, config: GenerationConfig, work: Work) -> None:
    size = max(1, work.settings["rows"] // work.n)

    def generate() -> list[Tokens]:
        order = sorted(range(len(work.prompts)), key=lambda row: (work.lengths[row], len(work.prompts[row])))
        found = {}
        for start in range(0, len(order), size):
            batch = order[start : start + size]
            width = max(len(work.prompts[row]) for row in batch)
            ids = torch.tensor([[-1] * (width - len(work.prompts[row])) + work.prompts[row] for row in batch])
            config.max_new_tokens = max(work.lengths[row] for row in batch)
            output = model.generate(ids.clamp(min=0), config, attention_mask=(ids >= 0).long())
            found |= zip(batch, output[:, width:].unflatten(0, (-1, work.n)).tolist(), strict=True)
        return [tokens for row in sorted(found) for tokens in found[row]]

    work.time(generate)


def continuous(model: Any, config: GenerationConfig, work: Work) -> None:
    """`generate_batch` is this loop with one length for all rows, and with the cache's allocation inside."""
    batching = ContinuousBatchingConfig()  # On a GPU it sizes itself from the free memory.
    if model.device.type == "cpu":
        tokens = work.settings.get("tokens", 256)
        batching = ContinuousBatchingConfig(page_size=32, num_blocks=1024, max_batch_tokens=tokens)
    config.eos_token_id = -1 if work.eos is None else work.eos
    with model.continuous_batching_context_manager(config, continuous_batching_config=batching) as manager:

        def generate() -> list[Tokens]:
            for row in sorted(range(len(work.prompts)), key=work.prompts.__getitem__):
                manager.add_request(work.prompts[row], str(row), work.lengths[row])
            found = []
            for result in manager:
                found.append((int(result.request_id.partition("_")[0]), result.generated_tokens))
                if len(found) == len(work.prompts) * work.n:
                    break
            return [tokens for _, tokens in sorted(found)]

        work.time(generate)


def main() -> None:
    work = Work.from_arguments()
    on_gpu = work.settings.get("gpu") and torch.cuda.is_available()
    model = AutoModelForCausalLM.from_pretrained(work.model, dtype="auto" if on_gpu else torch.float32)
    model.to("cuda" if on_gpu else "cpu")
    model.generation_config = config = GenerationConfig(eos_token_id=work.eos, pad_token_id=0)
    if work.temperature:
        config.update(do_sample=True, temperature=work.temperature, top_p=work.top_p, top_k=0)
        config.num_return_sequences = work.n
    (padded if "rows" in work.settings else continuous)(model, config, work)


if __name__ == "__main__":
    main()
