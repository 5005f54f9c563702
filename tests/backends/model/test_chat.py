"""The fast paths of tokenising give the same ids as transformers."""

import random
from datetime import UTC, datetime

import pytest
import tokenizers

from rowmill.backends.model import long_texts, words
from rowmill.backends.model.chat import ChatEncoder
from rowmill.backends.model.text import Tokenizer
from rowmill.backends.types.execution import ModelFiles
from tests.support.marks import slow
from tests.support.models import GPT2, PYTHIA, SMOLLM2
from tests.support.texts import CHAT_TEMPLATE, byte_level_tokenizer, sentence, sentencepiece_tokenizer

PIECES = ["the mill", " ", "\n", "é水🙂", "<s>", "</s>", "<|im_end|>", "<|im_", "\U000f0000", "[user]", "1234"]


def load(name, folder):
    if name in ("bytes", "sentencepiece"):
        made = byte_level_tokenizer() if name == "bytes" else sentencepiece_tokenizer()
        made.chat_template = CHAT_TEMPLATE
        made.save_pretrained(name := str(folder))
    return Tokenizer(ModelFiles(name, name))


@pytest.mark.parametrize("name", ["bytes", "sentencepiece", SMOLLM2])
@pytest.mark.parametrize("system", [slow([]), [{"role": "system", "content": "Grind it"}]])
def test_chats_encoded_together(name, system, tmp_path):
    tokenizer, generator = load(name, tmp_path), random.Random(0)

    def turn(role):
        return {"role": role, "content": "".join(generator.choices(PIECES, k=generator.randint(0, 2))) + "x"}

    chats = [system + list(map(turn, ["user", "assistant", "user"][: generator.randint(1, 3)])) for _ in range(200)]
    encoder = ChatEncoder(tokenizer, {}, datetime.now(UTC), tokenizer.vocabulary)
    together = encoder.encode_many(chats)
    assert 40 < len(together) < 200
    for index, chat in enumerate(chats):
        continued = chat[-1]["role"] == "assistant"
        expected = tokenizer.inner.apply_chat_template(
            chat, add_generation_prompt=not continued, continue_final_message=continued, sanitize_control_tokens=True
        )["input_ids"]
        assert encoder.encode(chat) == together.get(index, expected) == expected


@pytest.mark.parametrize(
    "name", ["sentencepiece", slow(GPT2), SMOLLM2, slow("google-bert/bert-base-uncased"), "google-t5/t5-small"]
)
def test_a_long_text_is_encoded_in_windows(name, tmp_path, monkeypatch):
    tokenizer, generator, sizes = load(name, tmp_path), random.Random(0), []
    monkeypatch.setattr(long_texts, "WINDOW_CHARACTERS", 2000)
    monkeypatch.setattr(long_texts, "OVERLAP_CHARACTERS", 400)
    window = long_texts._Window
    monkeypatch.setattr(long_texts, "_Window", lambda *arguments: sizes.append(arguments[-1]) or window(*arguments))
    prose = " ".join(sentence(generator, 5) + generator.choice(PIECES) for _ in range(600))
    assert tokenizer.encode(prose) == tokenizer.inner.encode(prose, add_special_tokens=False)
    assert max(sizes) == 2000
    for run in ("a", " ", "1", "=-", "水", "\n"):
        text = prose[:3000] + run * 5000 + prose[:3000]
        assert tokenizer.encode(text) == tokenizer.inner.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("name", ["bytes", slow(GPT2), SMOLLM2, slow(PYTHIA), slow("ibm-granite/granite-4.0-350m")])
def test_words_from_the_cache(name, tmp_path, monkeypatch):
    tokenizer, generator = load(name, tmp_path), random.Random(0)
    monkeypatch.setattr(words, "_MAX_WORDS", 300)
    pieces = [*PIECES, *" " * 8, *"\t\r\x1c\x85\xa0\u2003\u3000\u0301'.sA", "'ll", "<|endoftext|>", "x" * 50]
    for _ in range(10):
        texts = ["".join(generator.choices(pieces, k=generator.randint(0, 12))) for _ in range(300)]
        assert tokenizer.encode_all(texts) == tokenizer.inner(texts, add_special_tokens=False)["input_ids"]
    assert tokenizer._words is not None


def test_a_tokenizer_whose_tokens_join_words_gets_no_cache():
    def compiled(use_regex):
        made = tokenizers.Tokenizer(tokenizers.models.BPE())
        made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
        made.train_from_iterator(["by the way"] * 9, tokenizers.trainers.BpeTrainer(show_progress=False))
        return made

    others = [compiled(False), sentencepiece_tokenizer().backend_tokenizer]
    assert list(map(words.splits_into_words, [compiled(True), *others])) == [True, False, False]
