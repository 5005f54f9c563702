"""Where a result ends and what its text is, with the tokens given by hand."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rowmill.backends.heads.stops import Draft
from rowmill.backends.model.text import Tokenizer
from rowmill.backends.types.requests import Decoding
from rowmill.backends.types.route import ModelFiles
from tests.support.texts import BOS, EOS, byte_level_tokenizer, sentencepiece_tokenizer


@pytest.fixture(scope="module", params=[byte_level_tokenizer, sentencepiece_tokenizer])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    request.param().save_pretrained(folder)
    return Tokenizer(ModelFiles(str(folder), str(folder)))


def finish(tokenizer, text, then=(), prompt="the mill", eos=(EOS,), cut=0, **decoding):
    """The result when the model writes `text` and then the ids `then`."""
    prompt_ids = tokenizer.encode(prompt)
    tokens = [*tokenizer.encode(prompt + text)[len(prompt_ids) :], *then]
    draft = Draft("key", tuple(prompt_ids), Decoding(len(tokens) - cut, **decoding), frozenset(eos), tokenizer)
    return next(result for token in tokens if (result := draft.push(token, -1.0)))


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


@pytest.mark.parametrize("decoding", [{"stop_token_ids": (BOS,)}, {"stop": ("<s>",)}])
def test_a_stop_token(tokenizer, decoding):
    result = finish(tokenizer, " turns", then=[BOS, 70], **decoding)
    assert (result.text, result.finish_reason, result.token_ids[-1]) == (" turns", "stop", BOS)


@pytest.mark.parametrize("stop", [(), ("never",)])
@pytest.mark.parametrize("cut", [1, 2, 3])
def test_a_length_cut_inside_a_character_spoils_no_other(tokenizer, cut, stop):
    text = finish(tokenizer, " é漢🙂", cut=cut, stop=stop).text
    assert text.rstrip("\ufffd") == " é漢" != text


@given(st.text("ab é漢🙂\n,", max_size=12), st.sampled_from([(), ("never",)]))
def test_characters_split_over_tokens_come_out_whole(tokenizer, text, stop):
    assert finish(tokenizer, f" {text}.", prompt="mill 漢", stop=stop).text == f" {text}."
