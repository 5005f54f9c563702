"""Prompts and small tokenizers."""

import json
import random

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

WORDS = "the a mill river stone turns grain flour wheel water slow fast old new bread sack Answer , . ?".split(" ")  # noqa: SIM905
VOCABULARY = 320
BOS, EOS = 0, 1
CHAT_TEMPLATE = (
    "{{ bos_token }}{% if dated %}{{ strftime_now('%-d %b %Y, %H:%M 1%%') }}{% endif %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def sentence(generator, words):
    return " ".join(generator.choices(WORDS, k=words))


def prompts(count, seed=0, longest=30):
    """Prompts of many lengths. Two in three start with one of two shared prefixes, which end inside a cache block."""
    generator = random.Random(seed)
    prefixes = [sentence(generator, 37) + " ", sentence(generator, 21) + " ", ""]
    return [prefixes[index % 3] + sentence(generator, generator.randint(1, longest)) for index in range(count)]


def _corpus():
    generator = random.Random(0)
    return [sentence(generator, 20) for _ in range(50)]


def byte_level_tokenizer(adds_bos=False, chat=False):
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    inner.train_from_iterator(_corpus(), trainer)
    if adds_bos:
        inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return _wrap(inner, chat_template=CHAT_TEMPLATE if chat else None)


def sentencepiece_tokenizer():
    """Like Llama 2's: a space is part of the next token, the first is stripped, and rare characters are bytes."""
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    special = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    inner.train_from_iterator(_corpus(), trainers.BpeTrainer(special_tokens=special, show_progress=False))
    state = json.loads(inner.to_str())
    state["added_tokens"] = state["added_tokens"][:2]
    state["model"]["byte_fallback"] = True
    inner = Tokenizer.from_str(json.dumps(state))
    inner.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return _wrap(inner, clean_up_tokenization_spaces=True)


def _wrap(inner, **options):
    return PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>", **options)
