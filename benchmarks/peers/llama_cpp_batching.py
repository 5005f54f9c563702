"""llama.cpp with all rows in one batch. Common prefixes, and the prompt of several samples, are computed once."""

import llama_cpp as llama

from benchmarks.peers.llama_cpp_context import STEP_TOKENS, Context, Entry
from benchmarks.peers.work import Tokens, Work

_MIN_PREFIX = 16


def main() -> None:
    work = Work.from_arguments()
    rows, unified = len(work.prompts) * work.n, work.settings["unified"]
    sizes = [len(prompt) + length for prompt, length in zip(work.prompts, work.lengths, strict=True)]
    positions = sum(sizes) * work.n if unified else max(sizes) * rows
    context = Context(f"{work.model}/{work.settings['weights']}.gguf", rows, positions, unified)
    sampler = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
    llama.llama_sampler_chain_add(sampler, llama.llama_sampler_init_temp(work.temperature))
    llama.llama_sampler_chain_add(sampler, llama.llama_sampler_init_top_p(work.top_p, 1))
    llama.llama_sampler_chain_add(sampler, llama.llama_sampler_init_dist(0))
    outputs: list[Tokens] = [[] for _ in range(rows)]

    def run(entries: list[Entry]) -> None:
        for start in range(0, len(entries), STEP_TOKENS):
            context.decode(some := entries[start : start + STEP_TOKENS])
            for index, (_, _, row, is_output) in enumerate(some):
                if is_output and work.temperature:
                    outputs[row].append(llama.llama_sampler_sample(sampler, context.handle, index))
                elif is_output:
                    outputs[row].append(int(context.logits(index).argmax()))

    def prefill(tokens: Tokens, start: int, row: int) -> list[Entry]:
        return [(token, at, row, False) for at, token in enumerate(tokens[start:], start)]

    def share(source: int, targets: list[int]) -> None:
        for target in targets:
            llama.llama_memory_seq_cp(context.memory, source, target, -1, -1)

    def generate() -> list[Tokens]:
        rest = []
        for prefix, members in work.families(_MIN_PREFIX):
            run(prefill(prefix, 0, members[0] * work.n))
            share(members[0] * work.n, [member * work.n for member in members[1:]])
            rest += [prefill(work.prompts[member][:-1], len(prefix), member * work.n) for member in members]
        run([entry for entries in rest for entry in entries])
        for first in range(0, rows, work.n):
            share(first, list(range(first + 1, first + work.n)))
        running = list(range(rows))
        while running:
            texts = [work.prompts[row // work.n] + outputs[row] for row in running]
            run([(text[-1], len(text) - 1, row, True) for row, text in zip(running, texts, strict=True)])
            for row in list(running):
                if len(outputs[row]) == work.lengths[row // work.n] or outputs[row][-1] == work.eos:
                    running.remove(row)
                    llama.llama_memory_seq_rm(context.memory, row, -1, -1)
        return outputs

    run(prefill([9] * 40, 0, 0))
    llama.llama_memory_clear(context.memory, True)
    work.time(generate)


if __name__ == "__main__":
    main()
