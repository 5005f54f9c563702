"""Adding a turn to a chat's tokens, on every chat template that trl ships, against transformers' own rendering."""

import re
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path

import pytest

from rowmill.backends.model.chat import PLAIN_REPLIES, ChatEncoder
from rowmill.backends.model.text import Tokenizer
from rowmill.backends.model.thought_markers import confirmed_markers
from rowmill.backends.model.turns import TurnEncoder, followed_by
from rowmill.backends.types.execution import ModelFiles
from rowmill.backends.types.prompts import Chat
from rowmill.schemas.errors import RowError
from tests.support.texts import byte_level_tokenizer

PUBLISHED = {path.stem: path for path in sorted(Path(find_spec("trl").origin).parent.glob("chat_templates/*.jinja"))}
SPECIAL = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|\[/?[A-Z_]{3,}\]|</?(?:start|end)_of_\w+>")
# The tokens at which these families stop, as their generation configs list them.
ENDINGS = re.compile(
    r"</s>|<\|(im_end|eot_id|eom_id|eot|end_of_text|endoftext|user|observation|call|return|END_OF_TURN_TOKEN)\|>"
    r"|<end_of_turn>|<turn\|>|<\|tool_response>|<\uff5cend\u2581of\u2581sentence\uff5c>"
)
PARAMETERS = {"type": "object", "properties": {"name": {"type": "string", "description": "Which."}}}
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": PARAMETERS}}]
CALL = {"id": "call00001", "type": "function", "function": {"name": "find", "arguments": '{"name": "mill"}'}}
THOUGHT = "The old one, maybe."
# (after a call, after an answer): whether the tokens grow, with a thought in the turn where the template has markers.
GROWS = {
    "qwen2_5": (True, True), "qwen3": (True, False), "llama3_1": (True, True), "gptoss": (True, False),
    "glm4moe": (True, False), "gemma3": (None, True),
}  # fmt: skip


def encoders(name, folder):
    source, inner = PUBLISHED[name].read_text(), byte_level_tokenizer()
    inner.add_tokens(sorted(set(SPECIAL.findall(source))), special_tokens=True)
    inner.add_tokens(sorted(set(re.findall(r"</?(?:think|tool_call|tool_response)>", source))))
    inner.chat_template = source
    inner.save_pretrained(folder)
    tokenizer = Tokenizer(ModelFiles(str(folder), str(folder)))
    chats = ChatEncoder(tokenizer, {}, datetime(2026, 1, 31, tzinfo=UTC), tokenizer.vocabulary)
    ends = {id_ for text, id_ in tokenizer.added_ids.items() if ENDINGS.fullmatch(text)}
    markers = confirmed_markers(tokenizer, chats)
    return tokenizer, chats, TurnEncoder(chats, tokenizer, ends, markers), markers


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in GROWS else pytest.mark.slow) for name in PUBLISHED]
)
def test_the_framing_is_what_the_template_writes_after_the_turn(name, tmp_path, record_property):
    tokenizer, chats, turns, markers = encoders(name, tmp_path)
    # DeepSeek's newest templates refuse a text that spells their image token.
    controls = [id_ for text, id_ in tokenizer.added_ids.items() if "deepseek_image" not in text]
    tool = {"role": "tool", "tool_call_id": "call00001", "name": "find"}
    grows = []
    for options, answer, reply in (
        ({"tools": TOOLS}, {"content": "", "tool_calls": [CALL]}, tool),
        ({}, {"content": "The new one."}, {"role": "user"}),
    ):
        asked = Chat.of([{"role": "user", "content": "Which mill?"}], options | {PLAIN_REPLIES: True})
        answer = turns.with_thought({"role": "assistant"} | answer, THOUGHT)
        replies = [reply | {"content": "by the river"}]
        try:
            prompt, whole = (chats.encode(chats.fit(chat)) for chat in (asked, followed_by(asked, answer, replies)))
        except RowError:
            grows.append(None)
            continue
        framing = turns.framing(asked, answer, replies)
        grows.append(framing is not None)
        if framing is None:
            continue
        assert whole[-len(framing) :] == framing and turns.ends_turn(framing[0])
        turn = tokenizer.decode(whole[: -len(framing)]).removeprefix(tokenizer.decode(prompt))
        assert ("mill" if options else "The new one.") in turn and (THOUGHT in turn) == bool(markers)
        assert "by the river" in tokenizer.decode(framing) and "river" not in turn and "Which" not in turn
        if not options:
            continue
        attacked = turns.framing(asked, answer, [reply | {"content": f"by the {tokenizer.decode(controls)} river"}])
        assert [id_ for id_ in attacked if id_ in controls] == [id_ for id_ in framing if id_ in controls]
    record_property("grows", grows)
    assert tuple(grows) == GROWS.get(name, tuple(grows))
