"""Makes a random model write a given reply. Masks still overrule the script, and log-probabilities stay real."""

import shutil
from dataclasses import replace

import numpy as np

from rowmill.backends.output_processors.generation import GenerationProcessor
from rowmill.backends.types.outputs import BIAS, LogitBias
from tests.support.texts import CHAT_TEMPLATE, VOCABULARY, byte_level_tokenizer


def chat_model(mill, zoo, added=(), special=(), template=CHAT_TEMPLATE, **attributes):
    """Give the mill a model with this chat template and these added tokens, and return its tokenizer."""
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
    """Answer every prompt that contains a key of `scripts` with its value. A script resumes after a forced token."""
    sampling_batch = GenerationProcessor._sampling_batch
    replies = {key: tokenizer.encode(text) for key, text in scripts.items()}

    def wanted(sequence, step):
        """The next token at `step`, which differs between the samples and draft positions of one sequence."""
        tokens = sequence.tokens.tolist()
        prompt, said = tokenizer.decode(tokens[: sequence.prompt_length]), tokens[sequence.prompt_length :][:step]
        reply = next(tokens for key, tokens in replies.items() if key in prompt)

        def agreement(at):
            back = zip(reversed(reply[:at]), reversed(said), strict=False)
            return next((count for count, (a, b) in enumerate(back) if a != b), min(at, len(said)))

        return reply[max(range(len(reply)), key=agreement)]

    def steered(self, draws, outputs):
        sequences = [draws.table.sequences[slot] for slot in draws.slots[draws.rows]]
        biases = np.array([(token, 1000) for token in map(wanted, sequences, draws.steps)], BIAS)
        batch = sampling_batch(self, draws, outputs)
        logit_bias = batch.logit_bias or LogitBias.none(len(biases))
        logit_bias.ranges[:, 3:] = np.arange(len(biases))[:, None] + [0, 1]
        return replace(batch, logit_bias=replace(logit_bias, biases=biases))

    monkeypatch.setattr(GenerationProcessor, "_sampling_batch", steered)
