"""Conversations in `show`, `try`, the report and JSONL."""

import json
import re
from importlib.resources import files

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from lxml import html

from rowmill.runner.cli import main
from rowmill.runner.output.chats import turns_of
from tests.support.agents import ADD_ONE
from tests.support.models import tokenizer_of

CALL = pa.struct(
    {"id": pa.string(), "type": pa.string(), "function": pa.struct({"name": pa.string(), "arguments": pa.string()})}
)
MESSAGE = pa.struct(
    dict.fromkeys(["role", "content", "reasoning_content", "tool_call_id", "name"], pa.string())
    | {"tool_calls": pa.list_(CALL)}
)
REPLY = "<b>5</b>\x1b[2J[red]\nassistant forged"


def chat(arguments, reply=REPLY):
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": arguments}}
    return [
        {"role": "user", "content": "2 and 3?"},
        {"role": "assistant", "reasoning_content": "I add.", "tool_calls": [call]},
        {"role": "tool", "content": reply, "tool_call_id": "c1", "name": "add"},
        {"role": "assistant", "content": "It is 5."},
    ]


def run_on(mill, chats, **sections):
    columns = {"ids": [[7, at] for at in range(len(chats))], "chat": pa.array(chats, pa.list_(MESSAGE))}
    pq.write_table(pa.table(columns), mill.folder / "chats.parquet")
    return mill.run(None, "out", input={"uri": "chats.parquet"}, **sections)


def test_a_kept_chat_is_a_conversation_in_which_text_stays_text(hashing_mill, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "160")
    run = run_on(hashing_mill, [chat('{"a": 2}'), None, []])
    escaped = "add: <b>5</b>\\x1b[2J[red]"
    turns = [("user", "2 and 3?"), ("thought", "I add."), ("call", 'add({"a": 2})'), ("tool", escaped)]
    for command in (["show", str(run.folder)], ["try", str(hashing_mill.folder / "job.yaml")]):
        assert main(command) == 0
        printed = capsys.readouterr().out
        columns = {len(re.search(f"(?m)^(.*{label} ){re.escape(text)}", printed)[1]) for label, text in turns}
        assert columns == {len(re.search("(?m)^(.*)assistant forged", printed)[1])} and "\x1b" not in printed
    page = html.parse(run.folder / "_rowmill/report.html")
    labels, texts = (page.xpath(f"//dl[@class='chat']/{tag}/text()") for tag in ("dt", "dd"))
    assert labels == [*(label for label, _ in turns), "assistant"] and texts[3] == f"{escaped}\nassistant forged"


def test_long_chats_and_texts_keep_their_start_and_their_end():
    messages = [{"role": "user", "content": f"<{at}" + "x\n"[at % 2] * 10_000 + f"{at}>"} for at in range(100)]
    turns = turns_of(messages)
    assert [turn.text[:3] for turn in (turns[0], turns[-1])] == ["<0x", "<99"] and turns[-1].text.endswith("99>")
    assert len(turns) == 15 and turns[5].text == "86 more messages"
    assert all(len(turn.text) <= 400 and turn.text.count("\n") < 8 for turn in turns)


def test_chats_in_other_forms():
    parts = [{"type": "image", "text": None}, {"type": "text", "text": "What?"}]
    messages = [{"from": "gpt", "value": "Hi"}, None, {"role": "user", "content": parts}, {"role": None, "content": 1}]
    assert [turn[1:] for turn in turns_of(messages)] == [
        ("assistant", "Hi"),
        ("user", "[image]\nWhat?"),
        ("", "{'content': 1}"),
    ]


def exported(run, *flags):
    file = run.folder.parent / "train.jsonl"
    assert main(["export", str(run.folder), str(file), *flags]) == 0
    return list(map(json.loads, file.read_text().splitlines()))


def with_content(messages):
    return [{"content": ""} | message for message in messages]


def test_jsonl_has_no_padding_and_arguments_as_objects_unless_verbatim(hashing_mill, capsys):
    texts = ['{"a": null}', "{broken", '{"a": "\\ud800"}']
    run = run_on(hashing_mill, [*map(chat, texts), None])
    objects = [with_content(chat(arguments)) for arguments in [{"a": None}, *texts[1:]]]
    assert exported(run, "--columns", "messages=chat") == [{"messages": one} for one in [*objects, None]]
    assert [row["chat"] for row in exported(run, "--verbatim")][:3] == [with_content(chat(text)) for text in texts]
    for columns, message in [("a=chat,a=ids", "two columns would be called 'a'"), ("a=chats", "no column 'chats'")]:
        assert main(["export", str(run.folder), str(run.folder.parent / "a.csv"), "--columns", columns]) == 2
        assert message in capsys.readouterr().err


def test_an_episode_is_shown_tried_and_exported_as_it_ran(mill, agent, capsys, monkeypatch):
    from datasets import load_dataset

    monkeypatch.setenv("COLUMNS", "120")
    agent(calls=[ADD_ONE], answers=[])
    settings = {"episode": {"environment": "pile.py:Pile", "max_turns": 2}}
    run = mill.run([{"prompt": "the mill", "goal": 10}], "out", **settings)
    call = 'call add({"amount": 1})'
    assert main(["show", str(run.folder)]) == 0
    printed = capsys.readouterr().out
    assert re.findall(r"\w+", printed.splitlines()[1]) == ["out_row", "out_messages", "out_reward"]
    assert printed.count(call) == 2
    page = html.parse(run.folder / "_rowmill/report.html")
    assert page.xpath("//dl[@class='chat']/dt/text()") == ["user", "call", "tool", "call"]
    assert main(["try", str(mill.folder / "job.yaml"), "episode.max_turns=3"]) == 0
    printed = capsys.readouterr().out
    assert (printed.count(call), printed.count("out_reward: ")) == (2 + 3, 2)

    exported(run, "--columns", "messages=out_messages,tools=out_tools")
    file, tokenizer = str(mill.folder / "train.jsonl"), tokenizer_of(mill.model)
    (row,) = load_dataset("json", data_files=file, split="train", cache_dir=str(mill.folder / "cache"))
    text = tokenizer.apply_chat_template(row["messages"], tools=json.loads(row["tools"]), tokenize=False)
    assert text.rstrip().endswith(tokenizer.decode(run["out_token_ids"][0])) and "How many sacks" in text


@pytest.mark.slow
@pytest.mark.parametrize("template", ["qwen3", "glm4moe", "llama3_1"])
def test_trl_trains_on_the_export_as_on_chats_written_by_hand(hashing_mill, zoo, template):
    from datasets import load_dataset
    from transformers import AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    arguments, folder = [{"a": 2, "b": 3}, {"c": "x"}], hashing_mill.folder
    exported(run_on(hashing_mill, [chat(json.dumps(one), "5") for one in arguments]), "--columns", "messages=chat")
    data = load_dataset("json", data_files=str(folder / "train.jsonl"), split="train", cache_dir=str(folder / "cache"))
    tokenizer = AutoTokenizer.from_pretrained(zoo.folder("llama"))
    tokenizer.chat_template = files("trl").joinpath(f"chat_templates/{template}.jinja").read_text()
    settings = SFTConfig(str(folder / "trained"), use_cpu=True, bf16=False, report_to="none", max_length=None)
    trainer = SFTTrainer(str(zoo.folder("llama")), settings, train_dataset=data, processing_class=tokenizer)
    expected = [tokenizer.apply_chat_template(with_content(chat(one, "5")))["input_ids"] for one in arguments]
    assert list(trainer.train_dataset["input_ids"]) == expected
