"""The prompts that the generation benchmark runs."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.harness import read_jsonl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ROWS, _EXAMPLES = 32, 4
_GOODS = ["apples", "books", "coins", "tickets", "marbles", "pencils", "stamps", "eggs"]
_PLACES = ["shop", "school", "farm", "club", "market", "library"]


@dataclass(frozen=True)
class Workload:
    prompts: list[str]
    chat: bool
    max_new_tokens: int
    # Made-up prompts would end at arbitrary lengths, so there every row runs to its limit.
    ignore_eos: bool

    @property
    def rows(self) -> list[dict[str, Any]]:
        return [{"prompt": prompt} for prompt in self.prompts]

    @property
    def job(self) -> dict[str, Any]:
        sampling = {"max_new_tokens": self.max_new_tokens, "ignore_eos": self.ignore_eos}
        return {"prompt": {"chat": self.chat}, "model": {"uri": MODEL}, "sampling": sampling}


def workloads(gsm8k: Path | None) -> dict[str, Workload]:
    if gsm8k:
        questions, examples = read_jsonl(gsm8k / "test.jsonl")[:_ROWS], read_jsonl(gsm8k / "train.jsonl")[:_EXAMPLES]
    else:
        generator = random.Random(0)
        questions = [made_up(generator, generator.randint(1, 6)) for _ in range(_ROWS)]
        examples = [made_up(generator, 3) for _ in range(_EXAMPLES)]
    shots = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in examples)
    return {
        "chat": Workload([row["question"] for row in questions], True, 128, not gsm8k),
        "fewshot": Workload(
            [f"{shots}Question: {row['question']}\nAnswer:" for row in questions], False, 32, not gsm8k
        ),
    }


def made_up(generator: random.Random, steps: int) -> dict[str, str]:
    goods, place, total = generator.choice(_GOODS), generator.choice(_PLACES), generator.randint(10, 99)
    question, answer = f"A {place} has {total} {goods}.", ""
    for _ in range(steps):
        more = generator.randint(2, 40)
        question += f" Then it gets {more} more from a {generator.choice(_PLACES)}."
        answer += f"That makes {total} + {more} = {total + more}.\n"
        total += more
    return {"question": f"{question} How many {goods} does it have now?", "answer": f"{answer}#### {total}"}
