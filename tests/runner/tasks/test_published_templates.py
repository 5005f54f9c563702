"""Every chat template that trl ships: what it writes for a thought and for calls comes back as it went in."""

import json
import os
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import pyarrow as pa
import pytest

from rowmill.backends.types.results import Generation
from rowmill.runner.execute import executor_of
from rowmill.runner.plan.binding import bind
from rowmill.runner.plan.model import ResolvedModel
from rowmill.schemas import JobError, load_job
from tests.support.texts import EOS, VOCABULARY, byte_level_tokenizer

# One template for each way to write thoughts and calls, and one that writes neither.
COVERING = (
    "deepseekv3",
    "gemma4",
    "glm4_7",
    "gptoss",
    "lfm2_2_5",
    "llama3_1",
    "mistral_v2",
    "phi4",
    "qwen3",
    "qwen3_6",
)
TEMPLATES = [
    pytest.param(path, id=path.stem, marks=() if path.stem in COVERING else pytest.mark.slow)
    for path in sorted(Path(find_spec("trl").origin).with_name("chat_templates").glob("*.jinja"))
]
QUESTION, THOUGHT, ANSWER = "Which mill?", "The old one, maybe.", "The new one."
PROPERTIES = {
    "zip": {"anyOf": [{"type": "string"}, {"type": "null"}], "type": ["string", "null"]},
    "code": {"type": "string"},
    "note": {"type": "string"},
    "limit": {"type": "integer"},
    "open": {"type": "boolean"},
    "place": {"type": "object", "properties": {"tags": {"type": "array", "items": {"type": "string"}}}},
}
SCHEMA = {"type": "object", "properties": {key: own | {"description": key} for key, own in PROPERTIES.items()}}
TOOLS = [{"type": "function", "function": {"name": "find_mill", "description": "Finds.", "parameters": SCHEMA}}]
ARGUMENTS = {
    "zip": "94110", "code": "1.10", "note": "it's true, é", "limit": 3, "open": False,
    "place": {"tags": ["a b", "7"], "near": {"km": 2.5}},
}  # fmt: skip
# What real tokenizers hold as special tokens. Think tags and the like are plain text here.
SPECIAL = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|\[/?[A-Z_]{3,}\]|</?(?:start|end)_of_\w+>")


class Template:
    def __init__(self, path, mill, zoo):
        self.source, self.mill = path.read_text(), mill
        self.tokenizer = tokenizer = byte_level_tokenizer()
        tokenizer.add_tokens(sorted(set(SPECIAL.findall(self.source))), special_tokens=True)
        tokenizer.chat_template = self.source
        sizes = {"vocab_size": VOCABULARY + 128, "max_position_embeddings": 16384}
        mill.model = shutil.copytree(zoo.folder("llama", **sizes), mill.folder / "model")
        tokenizer.save_pretrained(mill.model)
        self.options = {
            name: True for name in ("enable_thinking", "thinking") if re.search(rf"\b{name}\b", self.source)
        }

    def reply(self, message, **options):
        """What follows the prompt where transformers renders that message. None if the template leaves it out."""

        def rendered(*messages):
            chat = [{"role": "user", "content": QUESTION}, *messages]
            more = {"add_generation_prompt": not messages, "tokenize": False} | self.options | options
            return self.tokenizer.apply_chat_template(chat, **more).rpartition(QUESTION)[2]

        try:
            prompt, whole = rendered(), rendered({"role": "assistant"} | message)
        except Exception:
            return None
        if not whole.startswith(prompt):
            # It keeps no thought in a past turn, and so the model's reply has the one that the prompt opens.
            common = os.path.commonprefix([prompt, whole])  # noqa: RUF071
            shared = common.rpartition("<think")[0] or common.removesuffix("<")
            opens = prompt.rstrip().endswith("<think>")
            return f"{THOUGHT}</think>" * opens + whole[len(shared) :].rpartition("</think>")[2]
        return whole[len(prompt) :]

    def cells(self, reply, **prompt):
        """As a job at its default settings reads that reply."""
        job = load_job(self.mill.job(prompt=prompt | {"chat_options": self.options}, sampling=None))
        setup = ResolvedModel(bind(job, pa.schema({"prompt": pa.string()})), executor_of(job), None)
        (row,) = setup.request_builder.prepare([{"prompt": QUESTION}], [0])
        drawn = Generation(
            "", None, [*self.tokenizer.encode(reply.partition("</s>")[0], add_special_tokens=False), EOS], None, "eos"
        )
        result = setup.task.completions.reread(drawn, row.request.prompt, row.request.params)
        return setup.task.cells(result, row.slots[0])


@pytest.mark.parametrize("path", TEMPLATES)
def test_a_thought_and_a_call_come_back(path, mill, zoo, record_property):
    template, thinking = (
        Template(path, mill, zoo),
        dict.fromkeys(("reasoning_content", "reasoning", "thinking"), THOUGHT),
    )
    if (reply := template.reply({"content": ANSWER} | thinking)) and ANSWER in reply:
        cells = template.cells(reply[: reply.index(ANSWER) + len(ANSWER)])
        assert (cells.get("reasoning") or "", cells["text"].strip(), cells.get("error")) == (
            THOUGHT * (THOUGHT in reply),
            ANSWER,
            None,
        )
        record_property("thought", THOUGHT in reply)
    call = {"id": "call00001", "type": "function", "function": {"name": "find_mill", "arguments": ARGUMENTS}}
    as_text = call | {"function": call["function"] | {"arguments": json.dumps(ARGUMENTS)}}
    replies = (
        template.reply({"content": "", "tool_calls": [each]} | thinking, tools=TOOLS) for each in (call, as_text)
    )
    reply = next((each for each in replies if each and "find_mill" in each), None)
    try:
        cells = template.cells(reply or ANSWER, tools=TOOLS)
    except JobError as error:
        assert str(error).startswith("prompt") and "chat template" in str(error)
        # DeepSeek's older templates write calls, and never show the model its tools.
        assert reply is None or "leaves out the tools" in str(error)
        record_property("call", "refused: writes no call" if reply is None else "refused: shows no tools")
        return
    assert [(each["name"], json.loads(each["arguments"])) for each in cells["tool_calls"]] == [("find_mill", ARGUMENTS)]
    assert (cells.get("reasoning") or "", cells.get("error")) == (THOUGHT * (THOUGHT in reply), None)
    record_property("call", "read")
