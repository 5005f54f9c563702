"""Where a result ends and what its text is, with the tokens given by hand."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rowmill.backends.model.text import Continuation, Tokenizer
from rowmill.backends.output_processors.completion import Completion
from rowmill.backends.output_processors.constraints import GrammarCompiler
from rowmill.backends.output_processors.stops import StopConditions
from rowmill.backends.types.execution import ModelFiles
from rowmill.backends.types.requests import Sample, SamplingParams
from tests.support.texts import BOS, EOS, byte_level_tokenizer, sentencepiece_tokenizer


@pytest.fixture(scope="module", params=[byte_level_tokenizer, sentencepiece_tokenizer])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    request.param().save_pretrained(folder)
    return Tokenizer(ModelFiles(str(folder), str(folder)))


def finish(tokenizer, text, then=(), prompt="the mill", eos=(EOS,), cut=0, **params):
    """The result when the model writes `text` and then the ids `then`."""
    prompt_ids = tokenizer.encode(prompt)
    tokens = [*tokenizer.encode(prompt + text)[len(prompt_ids) :], *then]
    return complete(tokenizer, prompt_ids, tokens, SamplingParams(len(tokens) - cut, **params), eos)


def complete(tokenizer, prompt, tokens, params, eos=(EOS,)):
    stops, grammars = StopConditions(params, frozenset(eos), tokenizer), GrammarCompiler(tokenizer, frozenset(eos), 1)
    completion = Completion(Sample("key"), prompt, params, stops, tokenizer, grammars)
    return next(result for token in tokens if (result := completion.push(token, -1.0)))


def test_leading_and_inner_spaces_are_kept(tokenizer):
    assert finish(tokenizer, " turns , slow .").text == " turns , slow ."


@pytest.mark.parametrize("eos", [BOS, EOS])
def test_every_eos_id_ends_a_row_beside_stop_strings(tokenizer, eos):
    result = finish(tokenizer, " turns", then=[eos, 70], eos=(BOS, EOS), stop=("never",))
    assert (result.text, result.finish_reason, result.token_ids[-1]) == (" turns", "eos", eos)


def test_an_eos_in_the_prompt_ends_nothing(tokenizer):
    assert finish(tokenizer, " turns", prompt="a</s> mill").finish_reason == "length"


def test_ignore_eos(tokenizer):
    result = finish(tokenizer, " turns", then=[EOS, EOS], ignore_eos=True)
    assert (result.text, result.finish_reason, result.token_ids[-2:]) == (" turns", "length", [EOS, EOS])


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        (("ns the wh",), " tur"),
        (("wheel", "ee"), " turns the "),
        (("ee", "wheel"), " turns the "),
        (("slow", "the"), " turns "),
        ((" turns",), ""),
        (("🙂",), " turns the wheel "),
    ],
)
def test_the_text_is_cut_at_the_earliest_stop_string(tokenizer, stop, text):
    result = finish(tokenizer, " turns the wheel 🙂 slow", stop=stop)
    assert (result.text, result.finish_reason) == (text, "stop")


def test_a_stop_string_does_not_reach_back_into_the_prompt(tokenizer):
    assert finish(tokenizer, " turns", stop=("mill turns",)).finish_reason == "length"


@pytest.mark.parametrize("params", [{"stop_token_ids": (BOS,)}, {"stop": ("<s>",)}])
def test_a_stop_token(tokenizer, params):
    result = finish(tokenizer, " turns", then=[BOS, 70], **params)
    assert (result.text, result.finish_reason, result.token_ids[-1]) == (" turns", "stop", BOS)


@pytest.mark.parametrize("stop", [(), ("never",)])
@pytest.mark.parametrize("cut", [1, 2, 3])
def test_a_length_cut_inside_a_character_spoils_no_other(tokenizer, cut, stop):
    text = finish(tokenizer, " é漢🙂", cut=cut, stop=stop).text
    assert text.rstrip("\ufffd") == " é漢" != text


@given(st.text("ab é漢🙂\n,", max_size=12), st.sampled_from([(), ("never",)]))
def test_characters_split_over_tokens_come_out_whole(tokenizer, text, stop):
    assert finish(tokenizer, f" {text}.", prompt="mill 漢", stop=stop).text == f" {text}."


@settings(max_examples=300)
@given(st.data())
def test_stop_strings_are_found_where_a_search_of_the_whole_text_finds_them(tokenizer, data):
    alphabet = sorted({token for piece in (" the mill", " é漢", "\n", "a") for token in tokenizer.encode(piece)})
    tokens, prompt = data.draw(st.lists(st.sampled_from(alphabet), min_size=1, max_size=20)), tokenizer.encode("the")
    whole, texts = Continuation(tokenizer, prompt), []
    for token in tokens:
        whole.extend([token])
        texts.append(whole.text)
    pieces = st.builds(
        lambda at, size: texts[-1][at : at + size] or "x", st.integers(0, len(texts[-1])), st.integers(1, 6)
    )
    stops = tuple(data.draw(st.lists(pieces, min_size=1, max_size=2)))
    count, text = next(((n, t) for n, t in enumerate(texts, 1) if any(s in t for s in stops)), (len(tokens), texts[-1]))
    result = complete(tokenizer, prompt, tokens, SamplingParams(len(tokens), stop=stops))
    assert result.token_ids == tokens[:count]
    assert result.text == text[: min((text.find(stop) for stop in stops if stop in text), default=None)]


def test_the_work_for_a_stop_string_does_not_grow_with_the_text(tokenizer, monkeypatch):
    searched, search = [], StopConditions.earliest_in
    monkeypatch.setattr(
        StopConditions, "earliest_in", lambda self, text: searched.append(len(text)) or search(self, text)
    )
    assert finish(tokenizer, " the old mill turns" * 300, stop=("windmills",)).finish_reason == "length"
    assert len(searched) == 300 and max(searched) < 30
