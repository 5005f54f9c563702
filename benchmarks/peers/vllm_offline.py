"""vLLM's offline engine in its ordinary mode, with its prefix cache."""

import os

from benchmarks.peers.work import Tokens, Work


def main() -> None:
    # It would report its use and look for its own address. The last two keep it to the kernels that it ships with.
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
    os.environ |= {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0"}
    from vllm import LLM, SamplingParams

    work = Work.from_arguments()
    longest = max(map(len, work.prompts)) + max(work.lengths)
    engine = LLM(work.model, skip_tokenizer_init=True, max_model_len=longest, attention_backend="FLASH_ATTN")

    def complete(rows: list[tuple[Tokens, int]]) -> list[list[Tokens]]:
        settings = {"n": work.n, "temperature": work.temperature, "top_p": work.top_p, "detokenize": False}
        replies = engine.generate(
            [{"prompt_token_ids": prompt} for prompt, _ in rows],
            [SamplingParams(max_tokens=length, ignore_eos=work.eos is None, **settings) for _, length in rows],
            use_tqdm=False,
        )
        return [[list(sample.token_ids) for sample in reply.outputs] for reply in replies]

    def generate() -> list[Tokens]:
        found = dict(zip(order, complete([(work.prompts[row], work.lengths[row]) for row in order]), strict=True))
        return [tokens for row in sorted(found) for tokens in found[row]]

    # The order that suits it best: rows with a common prefix together, and otherwise the longest first.
    families = [sorted(rows, key=lambda row: -work.lengths[row]) for _, rows in work.families(least=32)]
    order = [row for rows in sorted(families, key=lambda rows: -work.lengths[rows[0]]) for row in rows]
    complete([(prompt[::-1], 4) for prompt in work.prompts[:32]])  # Warms it up, with prompts that share nothing.
    work.time(generate)


if __name__ == "__main__":
    main()
