"""Has a random model say what a test needs. Masks still overrule it, and its log-probabilities stay its own."""

import shutil
from dataclasses import replace

import numpy as np

from rowmill.backends.heads.generation import GenerationHead
from rowmill.backends.types.outputs import Shifts
from tests.support.texts import CHAT_TEMPLATE, VOCABULARY, byte_level_tokenizer


def chat_model(mill, zoo, added=(), special=(), template=CHAT_TEMPLATE, **attributes):
    """Makes it the mill's model, and returns its tokenizer."""
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(list(added))
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.chat_template = template
    for name, value in attributes.items():
        setattr(tokenizer, name, value)
    sizes = {"vocab_size": VOCABULARY + 16, "max_position_embeddings": 2048}
    mill.model = shutil.copytree(zoo.folder("llama", **sizes), mill.folder / "model")
    tokenizer.save_pretrained(mill.model)
    return tokenizer


def follow(monkeypatch, tokenizer, scripts):
    """`scripts` has a reply for each prompt that holds its key. After a forced token, it finds its place again."""
    draws_of, replies = GenerationHead._draws, {key: tokenizer.encode(text) for key, text in scripts.items()}

    def wanted(completion):
        prompt, said = tokenizer.decode(completion._prompt), completion.tokens
        reply = next(tokens for key, tokens in replies.items() if key in prompt)

        def agreement(at):
            back = zip(reversed(reply[:at]), reversed(said), strict=False)
            return next((count for count, (a, b) in enumerate(back) if a != b), min(at, len(said)))

        return reply[max(range(len(reply)), key=agreement)]

    def steered(self, completions, *others):
        tokens, count = np.array(list(map(wanted, completions))), len(completions)
        shifts = Shifts(tokens, np.full(count, 1000, np.float32), np.arange(count + 1))
        return replace(draws_of(self, completions, *others), shifts=shifts)

    monkeypatch.setattr(GenerationHead, "_draws", steered)
