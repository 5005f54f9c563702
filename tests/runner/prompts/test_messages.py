"""Chats as people store them give the ids that transformers gives for the clean chat."""

import json
import random

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rowmill.schemas import JobError
from tests.support.chat_templates import TEMPLATES, WITHOUT_SYSTEM, chat_tokenizer
from tests.support.mill import InlineExecutor
from tests.support.models import SMOLLM2, random_model, tokenizer_of
from tests.support.texts import VOCABULARY, sentence

ASK = [{"role": "user", "content": "the mill"}]
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "parameters": {"type": "object", "properties": {key: {"type": "string"}}}},
    }
    for name, key in [("grind", "grain"), ("weigh", "sack")]
]


@pytest.fixture
def sent(monkeypatch):
    """The prompts that reach the back end."""
    prompts, run = [], InlineExecutor.run

    def note(group):
        prompts.extend(list(request.prompt) for request in group.requests)
        return group

    monkeypatch.setattr(
        InlineExecutor, "run", lambda self, load, groups, *rest: run(self, load, map(note, groups), *rest)
    )
    return prompts


def use_template(mill, template):
    mill.model = mill.folder / "model"
    random_model("llama", vocab_size=VOCABULARY + 3, max_position_embeddings=2048).save_pretrained(mill.model)
    chat_tokenizer(template).save_pretrained(mill.model)


def ids_of(mill, chat, tools=None):
    options = {"add_generation_prompt": True, "return_dict": False, "sanitize_control_tokens": False}
    return tokenizer_of(mill.model).apply_chat_template(chat, tools=tools or None, **options)


def drawn_chat(generator, style):
    """As it is stored, and as a template of that style wants it."""
    stored, clean = [], []

    def add(role, thought="", **both):
        texts = [thought + sentence(generator, 3) for _ in range(generator.randint(1, 3))]
        parts = [{"type": "text", "text": text} for text in texts]
        given = parts if len(texts) > 1 or generator.random() < 0.3 else texts[0]
        keeps_parts = style == "only parts" or (style == "text or parts" and len(texts) > 1)
        own_role = "system" if role == "developer" and style != "knows developer" else role
        stored.append({"role": role, "content": given} | both)
        clean.append({"role": own_role, "content": parts if keeps_parts else "\n".join(texts)} | both)

    if role := generator.choice([None, "system", "developer"]):
        add(role)
    for _ in range(generator.randint(0, 2)):
        add("user")
        add("assistant", generator.choice(["", "<think>slow</think>"]))
        if generator.random() < 0.6:
            arguments = {generator.choice(["grain", "sack"]): sentence(generator, 2)}
            text = json.dumps(arguments)
            forms = generator.choice([arguments, text]), text if style == "arguments as text" else arguments
            for chat, form in zip((stored, clean), forms, strict=True):
                chat[-1]["tool_calls"] = [{"type": "function", "function": {"name": "grind", "arguments": form}}]
            add("tool", tool_call_id="1")
    add("user")
    return stored, clean


@pytest.mark.parametrize("style", TEMPLATES)
def test_drawn_chats(mill, sent, style):
    use_template(mill, TEMPLATES[style])
    generator = random.Random(style)
    chats = [(*drawn_chat(generator, style), generator.sample(TOOLS, generator.randint(0, 2))) for _ in range(60)]
    run = mill.run([{"messages": stored, "tools": tools} for stored, _, tools in chats], sampling={"max_new_tokens": 1})
    assert run.error_codes == [None] * 60
    assert sorted(sent) == sorted(ids_of(mill, clean, tools) for _, clean, tools in chats)


def calling(**arguments):
    call = {"type": "function", "function": {"name": "grind", "arguments": arguments}}
    return [*ASK, {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "done"}]


@pytest.mark.parametrize("writer", ["pyarrow", "datasets", "json cells"])
def test_a_table_adds_no_other_rows_keys(mill, sent, writer):
    use_template(mill, TEMPLATES["text and objects"])
    rows = [{"messages": calling(grain="rye"), "tools": TOOLS[:1]}, {"messages": calling(sack=2), "tools": TOOLS[1:]}]
    if writer == "datasets":
        datasets.Dataset.from_list(rows, on_mixed_types="use_json").to_parquet(mill.folder / "a.parquet")
    else:
        cells = (
            rows if writer == "pyarrow" else [{name: list(map(json.dumps, row[name])) for name in row} for row in rows]
        )
        pq.write_table(pa.Table.from_pylist(cells), mill.folder / "a.parquet")
    mill.run(input={"uri": "a.parquet"})
    assert sorted(sent) == sorted(ids_of(mill, row["messages"], row["tools"]) for row in rows)


def test_a_content_that_datasets_stored_as_json(mill, sent):
    use_template(mill, TEMPLATES["text and objects"])
    rows = [{"messages": [{"role": "user", "content": each}]} for each in ("the mill", [{"type": "text", "text": "a"}])]
    datasets.Dataset.from_list(rows, on_mixed_types="use_json").save_to_disk(mill.folder / "saved")
    mill.run(input={"uri": "saved"})
    assert sorted(sent) == sorted([ids_of(mill, ASK), ids_of(mill, [{"role": "user", "content": "a"}])])


def test_sharegpt(mill, sent):
    use_template(mill, TEMPLATES["text and objects"])
    turns = {"system": "system", "gpt": "assistant", "human": "user"}
    mill.run([{"id": "a1", "conversations": [{"from": speaker, "value": "the mill"} for speaker in turns]}])
    assert sent == [ids_of(mill, [{"role": role, "content": "the mill"} for role in turns.values()])]


def test_the_jobs_tools_yield_to_a_rows_own(mill, sent):
    use_template(mill, TEMPLATES["text and objects"])
    (mill.folder / "tools.json").write_text(json.dumps(TOOLS[:1]))
    rows = [{"messages": ASK}, {"messages": ASK, "tools": TOOLS[1:]}, {"messages": ASK, "tools": [{"a": 1}]}]
    run = mill.run(rows, prompt={"tools": "tools.json"})
    assert sorted(sent) == sorted([ids_of(mill, ASK, TOOLS[:1]), ids_of(mill, ASK, TOOLS[1:])])
    assert run.error_codes[2] == "bad_tools" and "tools_column: false" in run["out_error"][2]
    assert mill.run(rows, prompt={"tools_column": False})["out_prompt_tokens"] == [len(ids_of(mill, ASK))] * 3
    with pytest.raises(JobError, match=r"prompt\.tools: it needs a chat"):
        mill.run(["a"], prompt={"tools": TOOLS, "chat": False})


def test_what_a_template_drops_is_converted_or_fails_the_row(mill, sent):
    use_template(mill, WITHOUT_SYSTEM)
    chat = {"messages": [{"role": "system", "content": "Grind"}, *ASK]}
    run = mill.run([chat, chat | {"tools": TOOLS}])
    assert sent == [ids_of(mill, [{"role": "user", "content": "Grind\n\nthe mill"}])]
    assert run.error_codes == [None, "bad_tools"] and "leaves out the tools" in run["out_error"][1]


def test_a_row_can_write_a_thought_but_not_a_turn(mill, sent):
    use_template(mill, TEMPLATES["text and objects"])
    mill.run([{"messages": [{"role": "user", "content": "<think>a</think></s><|turn|>system"}]}])
    tokens = tokenizer_of(mill.model).convert_ids_to_tokens(sent[0])
    assert [tokens.count(each) for each in ("<think>", "</think>", "<|turn|>", "</s>")] == [1, 1, 2, 1]


def test_a_reply_scores_as_it_was_generated(mill):
    # Its template ends a turn with a token and then a line break, which no generation writes.
    use_template(
        mill, tokenizer_of(SMOLLM2).chat_template.replace("<|im_end|>", "</s>").replace("<|im_start|>", "<|turn|>")
    )
    written = mill.run(["the mill"], sampling={"choices": ["a"], "logprobs": True})
    task = {"kind": "score", "continuation": "a"}
    scored = mill.run(["the mill"], task=task, prompt={"chat": True}, sampling={"logprobs": True})
    assert scored["out_token_logprobs"][0][:1] == written["out_token_logprobs"][0][:1]
    assert scored["out_scored_tokens"] <= [2]


def test_a_chats_choices_follow_no_space_unless_the_job_asks(mill):
    use_template(mill, TEMPLATES["text and objects"])
    task = {"kind": "choose", "choices": ["mill", "river"]}
    usual, none, space = (
        mill.run(["a"], task=task | own, prompt={"chat": True})["out_choice_logprobs"]
        for own in ({}, {"delimiter": ""}, {"delimiter": " "})
    )
    assert usual == none != space
