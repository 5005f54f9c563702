"""Has a random model say what a test needs. Masks still overrule it, and its log-probabilities stay its own."""

import shutil
from dataclasses import replace

import numpy as np

from rowmill.backends.output_processors.generation import GenerationProcessor
from rowmill.backends.types.outputs import BIAS, LogitBias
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
    draws_of, replies = GenerationProcessor._draws, {key: tokenizer.encode(text) for key, text in scripts.items()}

    def wanted(sequence, step):
        """Each of the samples that share a sequence, and each place of its draft, has its own step."""
        tokens = sequence.tokens.tolist()
        prompt, said = tokenizer.decode(tokens[: sequence.prompt_length]), tokens[sequence.prompt_length :][:step]
        reply = next(tokens for key, tokens in replies.items() if key in prompt)

        def agreement(at):
            back = zip(reversed(reply[:at]), reversed(said), strict=False)
            return next((count for count, (a, b) in enumerate(back) if a != b), min(at, len(said)))

        return reply[max(range(len(reply)), key=agreement)]

    def steered(self, own, outputs):
        sequences = [own.table.sequences[slot] for slot in own.slots[own.rows]]
        biases = np.array([(token, 1000) for token in map(wanted, sequences, own.steps)], BIAS)
        draws = draws_of(self, own, outputs)
        logit_bias = draws.logit_bias or LogitBias.none(len(biases))
        logit_bias.ranges[:, 3:] = np.arange(len(biases))[:, None] + [0, 1]
        return replace(draws, logit_bias=replace(logit_bias, biases=biases))

    monkeypatch.setattr(GenerationProcessor, "_draws", steered)
