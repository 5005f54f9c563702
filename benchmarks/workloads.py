"""The prompts that the generation benchmark runs."""

import random
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.harness import read_jsonl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = ("chat", "fewshot", "documents", "samples", "ragged")
_RAGGED_ROWS, _DOCUMENTS, _PROBLEMS_PER_DOCUMENT = 96, 8, 4
_PRECISIONS: dict[str, dict[str, str]] = {"default": {}, "float32": {"dtype": "float32"}, "int8": {"quantize": "int8"}}
_GOODS = ["apples", "books", "coins", "tickets", "marbles", "pencils", "stamps", "eggs"]
_PLACES = ["shop", "school", "farm", "club", "market", "library"]
_ASKS = ("What is the answer to problem {}?", "What does problem {} ask for, in a few words?")


@dataclass(frozen=True)
class Workload:
    prompts: list[str]
    # The most new tokens of each.
    lengths: list[int]
    chat: bool = True
    # Where the engines would end at different lengths, every row runs to its limit, so that all do the same work.
    ignore_eos: bool = True
    n: int = 1
    temperature: float = 0.0
    top_p: float = 1.0
    model: str = MODEL
    precision: str = "default"

    @property
    def rows(self) -> list[dict[str, Any]]:
        return [{"prompt": prompt, "length": length} for prompt, length in zip(self.prompts, self.lengths, strict=True)]

    @property
    def job(self) -> dict[str, Any]:
        sampling = {name: getattr(self, name) for name in ("ignore_eos", "n", "temperature", "top_p")}
        sampling["columns"] = {"max_new_tokens": "length"}
        return {
            "prompt": {"chat": self.chat},
            "model": {"uri": self.model} | _PRECISIONS[self.precision],
            "sampling": sampling,
        }

    @cached_property
    def tokens(self) -> list[list[int]]:
        if not self.chat:
            return self._tokenizer(self.prompts)["input_ids"]
        chats = [[{"role": "user", "content": prompt}] for prompt in self.prompts]
        return self._tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)

    @property
    def eos(self) -> int | None:
        return None if self.ignore_eos else self._tokenizer.eos_token_id

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.model)


def workloads(gsm8k: Path | None) -> dict[str, Workload]:
    generator = random.Random(0)
    if gsm8k:
        asked, solved = read_jsonl(gsm8k / "test.jsonl"), read_jsonl(gsm8k / "train.jsonl")
    else:
        asked = [made_up(generator, generator.randint(1, 6)) for _ in range(_RAGGED_ROWS)]
        solved = [made_up(generator, 5) for _ in range(_DOCUMENTS * _PROBLEMS_PER_DOCUMENT)]
    questions = [row["question"] for row in asked]
    shots = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in solved[:4])
    fewshot = [f"{shots}Question: {question}\nAnswer:" for question in questions[:32]]
    about_documents = _about_documents(solved)
    ragged = [round(4 * 64 ** (row / (_RAGGED_ROWS - 1))) for row in range(_RAGGED_ROWS)]  # 4 to 256
    generator.shuffle(about_documents)
    generator.shuffle(ragged)
    return {
        "chat": Workload(questions[:32], [128] * 32, ignore_eos=not gsm8k),
        "fewshot": Workload(fewshot, [32] * 32, chat=False, ignore_eos=not gsm8k),
        "documents": Workload(about_documents, [32] * len(about_documents), ignore_eos=not gsm8k),
        "samples": Workload(questions[:8], [64] * 8, n=8, temperature=0.8, top_p=0.95),
        "ragged": Workload(questions[:_RAGGED_ROWS], ragged),
        "alone": Workload(questions[:1], [128]),
    }


def _about_documents(solved: list[dict[str, str]]) -> list[str]:
    """A document is a few solved problems, and has two questions on each."""
    prompts = []
    for first in range(0, _DOCUMENTS * _PROBLEMS_PER_DOCUMENT, _PROBLEMS_PER_DOCUMENT):
        problems = list(enumerate(solved[first : first + _PROBLEMS_PER_DOCUMENT], 1))
        text = "".join(f"Problem {number}. {row['question']}\n{row['answer']}\n\n" for number, row in problems)
        prompts += [text + ask.format(number) for number, _ in problems for ask in _ASKS]
    return prompts


def made_up(generator: random.Random, steps: int) -> dict[str, str]:
    goods, place, total = generator.choice(_GOODS), generator.choice(_PLACES), generator.randint(10, 99)
    question, answer = f"A {place} has {total} {goods}.", ""
    for _ in range(steps):
        more = generator.randint(2, 40)
        question += f" Then it gets {more} more from a {generator.choice(_PLACES)}."
        answer += f"That makes {total} + {more} = {total + more}.\n"
        total += more
    return {"question": f"{question} How many {goods} does it have now?", "answer": f"{answer}#### {total}"}
