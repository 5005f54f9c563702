"""rowmill as inspect's model. Evals run in this process, without inspect's control server."""

import asyncio
import base64
import json
import subprocess
import sys
import threading
from collections import Counter

import psutil
import pytest
import torch
from inspect_ai import Task, eval
from inspect_ai._util.error import PrerequisiteError
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import (
    ChatMessageAssistant,
    ChatMessageTool,
    ChatMessageUser,
    ContentAudio,
    ContentImage,
    ContentReasoning,
    ContentText,
    GenerateConfig,
    ResponseSchema,
    get_model,
    get_model_info,
)
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import ToolCall, ToolCallError, ToolFunction, tool
from inspect_ai.util import JSONSchema
from transformers import AutoModelForCausalLM

import rowmill.runner.inspect_provider  # noqa: F401  Registers the provider, as its entry point does.
from rowmill.backends.engine.loop import EngineCore
from rowmill.runner.inspect_provider import requests
from rowmill.runner.inspect_provider.draws import CallHistory
from rowmill.schemas import JobError, RunError
from tests.support import vision_language
from tests.support.chat_templates import HERMES
from tests.support.models import generate_alone
from tests.support.processes import has_ended, wait_until
from tests.support.scripted import chat_model, follow
from tests.support.texts import CHAT_TEMPLATE, prompts

TAGS = ["<tool_call>", "</tool_call>"]
CALL = '<tool_call>\n{"name": "grind", "arguments": {"fine": true}}\n</tool_call>'
THINKING = CHAT_TEMPLATE.replace(
    "{{ m.content }}", "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
)
SWITCH = "{% if enable_thinking is false %}<think></think>{% endif %}"


@tool
def grind():
    async def execute(fine: bool):
        """Grind a sack.

        Args:
            fine: Whether to grind it finely.
        """
        return "flour" if fine else "grits"

    return execute


@solver
def grind_and_tell():
    """A random model writes a call only when it is made to."""

    async def solve(state, generate):
        state.tools, state.tool_choice = [grind()], ToolFunction("grind")
        state = await generate(state, tool_calls="single", max_tokens=80)
        state.tool_choice = "auto"
        return await generate(state, tool_calls="none", max_tokens=6)

    return solve


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("INSPECT_DISPLAY", "none")


@pytest.fixture
def model_of(spawning_mill):
    """Opens the mill's model, and closes it after the test."""
    opened = []

    def open_model(**arguments):
        arguments = {"hardware.accelerator": "cpu", "hardware.threads": 1, "hardware.data_parallel": 1} | arguments
        opened.append(get_model(f"rowmill/{spawning_mill.model}", memoize=False, **arguments))
        return opened[-1]

    yield open_model
    for model in opened:
        model.api.close()


@pytest.fixture
def steps(monkeypatch):
    """The counters of each step of an engine in this process."""
    seen, run = [], EngineCore.run

    def watched(self, groups):
        for output in run(self, groups):
            seen.append(Counter(output.counters))
            yield output

    monkeypatch.setattr(EngineCore, "run", watched)
    return seen


def ask(model, messages, tools=(), tool_choice=None, **config):
    return asyncio.run(model.generate(messages, tools, tool_choice, GenerateConfig(**config)))


def samples_of(mill, model, inputs, steps, **options):
    task = Task([Sample(text) for text in inputs], solver=steps)
    (log,) = eval(task, model, log_dir=str(mill.folder / "logs"), ctl_server=False, log_realtime=False, **options)
    assert log.status == "success", log.error.traceback
    return log.samples


def transcripts(samples):
    """By sample and epoch: the messages, without the random ids that inspect gives them, and the log-probabilities."""
    return {
        (sample.id, sample.epoch): (
            [message.model_dump(exclude={"id", "execution_id"}) for message in sample.messages],
            [event.output.choices[0].logprobs for event in sample.events if event.event == "model"],
        )
        for sample in samples
    }


def replicas():
    children = psutil.Process().children()
    return [child for child in children if not has_ended(child) and "rowmill.runner.execute.replica" in child.cmdline()]


def test_tokens_and_their_probabilities_are_those_of_transformers(mill, zoo, model_of):
    tokenizer = chat_model(mill, zoo)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "the old mill"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    reference = AutoModelForCausalLM.from_pretrained(mill.model, dtype=torch.float32)
    tokens, logprobs = generate_alone(reference, prompt, 9)
    model = model_of(dtype="float32")
    output = ask(model, "the old mill", system_message="Be brief.", max_tokens=9, top_logprobs=3)
    assert (output.completion, output.stop_reason) == (tokenizer.decode(tokens), "max_tokens")
    assert (output.usage.input_tokens, output.usage.output_tokens) == (len(prompt), 9)
    entries = output.choices[0].logprobs.content
    assert [entry.token for entry in entries] == [tokenizer.decode([token]) for token in tokens]
    assert [entry.logprob for entry in entries] == pytest.approx(logprobs, abs=1e-4)
    assert all(len(entry.top_logprobs) == 3 and entry.top_logprobs[0].logprob == entry.logprob for entry in entries)
    # inspect's own count would download tiktoken's vocabulary.
    assert asyncio.run(model.count_tokens("the old mill")) == len(tokenizer.encode("the old mill"))
    assert get_model_info(model.input_tokens_name()).context_length == 2048


@pytest.mark.slow
def test_a_task_with_a_tool_has_equal_transcripts_at_1_and_32_connections(mill, zoo, model_of, steps):
    chat_model(mill, zoo, TAGS, template=HERMES)
    model, inputs, runs, widest = model_of(), [*prompts(4, longest=5), "twin", "twin"], [], []
    for connections in (32, 1):
        options = {"epochs": 2, "temperature": 1.0, "logprobs": True, "max_connections": connections}
        runs.append(transcripts(samples_of(mill, model, inputs, grind_and_tell(), **options)))
        widest.append(max(step["step_rows"] for step in steps))
        counters = sum(steps, Counter())
        steps.clear()
    assert runs[0] == runs[1]
    assert widest[0] > 1 == widest[1]
    assert counters["prefix_hit_tokens"] > 4 * counters["tokens_computed"]
    assert {tuple(turn["role"] for turn in chat) for chat, _ in runs[0].values()} == {
        ("user", "assistant", "tool", "assistant")
    }
    assert {chat[2]["content"] for chat, _ in runs[0].values()} == {"flour", "grits"}
    assert len({chat[-1]["content"] for chat, _ in runs[0].values()}) == 12


@pytest.mark.slow
def test_equal_calls_within_a_sample_draw_differently_and_repeat(mill, zoo, model_of):
    chat_model(mill, zoo)

    @solver
    def votes():
        async def solve(state, generate):
            outputs = await asyncio.gather(*(get_model().generate(state.messages) for _ in range(3)))
            outputs += [await get_model().generate(state.messages) for _ in range(3)]
            state.metadata["votes"] = [output.completion for output in outputs]
            return state

        return solve

    model, options = model_of(), {"temperature": 1.0, "max_tokens": 6}
    first, again, reseeded = (
        samples_of(mill, model, ["grain"], votes(), **options, **more)[0].metadata["votes"]
        for more in ({"max_connections": 1}, {}, {"seed": 1})
    )
    assert first == again
    assert len({*first, *reseeded}) == 12


def test_branches_and_retries_draw_the_same_whichever_call_comes_first():
    async def identities(delays):
        history = CallHistory("sample", 1)

        async def branch(delay):
            with history.identity("model", {"messages": ["first"]}) as first:
                await asyncio.sleep(0)
            for _ in range(delay):
                with pytest.raises(TimeoutError), history.identity("model", {"messages": ["second"]}):
                    raise TimeoutError
                await asyncio.sleep(0)
            with history.identity("model", {"messages": ["second"]}) as second:
                return first, second

        return await asyncio.gather(*map(branch, delays))

    found = asyncio.run(identities([0, 2, 4]))
    assert found == asyncio.run(identities([4, 2, 0]))
    assert len({identity for pair in found for identity in pair}) == 6


def test_no_id_of_inspects_reaches_the_prompt_or_the_draw(mill, zoo, model_of, monkeypatch):
    ids = "{{ m.tool_call_id }}{% for call in m.tool_calls or [] %}{{ call.id }}{% endfor %}"
    tokenizer = chat_model(mill, zoo, TAGS, template=HERMES.replace("{{ m.content }}", "{{ m.content }}" + ids))

    def chat(first, second):
        calls = [ToolCall(id_, "grind", {"fine": True}) for id_ in (first, second)]
        failed = ChatMessageTool(content="", tool_call_id=second, error=ToolCallError("unknown", "wet"))
        done = ChatMessageTool(content="flour", tool_call_id=first)
        return [ChatMessageUser(content="go"), ChatMessageAssistant(content="", tool_calls=calls), failed, done]

    options = {"tools": [grind()], "temperature": 1.0, "max_tokens": 6}
    assert (
        ask(model_of(), chat("a", "b"), **options).completion == ask(model_of(), chat("x", "y"), **options).completion
    )
    follow(monkeypatch, tokenizer, {"[tool]Error: wetcall00002</s>[tool]flourcall00001": "paired</s>"})
    assert ask(model_of(), chat("a", "b"), [grind()]).completion == "paired"


def test_calls_are_run_and_an_unreadable_one_is_reported_to_the_model(mill, zoo, model_of, monkeypatch):
    tokenizer = chat_model(mill, zoo, TAGS, template=HERMES)
    scripts = {"[tool]Error": "sorry", "[tool]flour": "done", "garble": "<tool_call>\n{grind", "good": CALL}
    follow(monkeypatch, tokenizer, {key: f"{text}</s>" for key, text in scripts.items()})
    good, garbled = samples_of(mill, model_of(), ["good", "garble"], [use_tools(grind()), generate()])
    (call,) = good.messages[1].tool_calls
    assert (call.function, call.arguments, call.parse_error) == ("grind", {"fine": True}, None)
    assert [message.text for message in good.messages[1:]] == ["", "flour", "done"]
    assert [event.output.stop_reason for event in good.events if event.event == "model"] == ["tool_calls", "stop"]
    assert (garbled.messages[2].error.type, garbled.messages[3].text) == ("parsing", "sorry")


def test_tool_choice_and_parallel_calls(mill, zoo, model_of, monkeypatch):
    tokenizer = chat_model(mill, zoo, TAGS, template=HERMES)
    model, coarse = model_of(), CALL.replace("true", "false")
    forced = ask(model, "go", [grind()], "any", parallel_tool_calls=False)
    assert [call.function for call in forced.message.tool_calls] == ["grind"]
    follow(monkeypatch, tokenizer, {"Grind a sack": f"{CALL}\n{coarse}</s>", "go": "no tools</s>"})
    first, second = ask(model, "go", [grind()]).message.tool_calls
    assert (first.arguments, second.arguments) == ({"fine": True}, {"fine": False}) and first.id != second.id
    assert len(ask(model, "go", [grind()], parallel_tool_calls=False).message.tool_calls) == 1
    assert ask(model, "go", [grind()], "none").completion == "no tools"


@pytest.mark.parametrize("switch", [SWITCH, ""])
def test_thoughts_go_in_and_out_within_their_budget(mill, zoo, model_of, monkeypatch, switch):
    tokenizer = chat_model(mill, zoo, ["<think>", "</think>"], template=THINKING + switch)
    scripts = {"<think>earlier</think>": "seen", "<think></think>": "at once", "": "<think>a slow river</think>bread"}
    follow(monkeypatch, tokenizer, {key: f"{text}</s>" for key, text in scripts.items()})
    model = model_of()
    output = ask(model, "why")
    assert output.message.content == [ContentReasoning(reasoning="a slow river"), ContentText(text="bread")]
    assert output.usage.reasoning_tokens == len(tokenizer.encode("<think>a slow river</think>"))
    short = ask(model, "why", reasoning_tokens=2)
    assert short.completion == "bread" and short.usage.reasoning_tokens < output.usage.reasoning_tokens
    assert ask(model, "why", reasoning_effort="none").message.content == ("at once" if switch else "bread")
    cut = ask(model, "why", max_tokens=3)
    assert (cut.completion, cut.stop_reason) == ("", "max_tokens")
    earlier = ChatMessageAssistant(content=[ContentReasoning(reasoning="earlier"), ContentText(text="so")])
    chat = [ChatMessageUser(content="why"), earlier, ChatMessageUser(content="and")]
    assert ask(model, chat).completion == "seen"
    assert ask(model, chat, reasoning_history="none").completion == "bread"


def test_a_thought_that_would_be_graded_as_the_answer_is_an_error(mill, zoo, model_of, monkeypatch):
    follow(monkeypatch, chat_model(mill, zoo, special=["<think>", "</think>"]), {"": "<think>hm</think>bread</s>"})
    with pytest.raises(JobError, match=r"sampling\.reasoning: true"):
        ask(model_of(), "why")
    assert ask(model_of(**{"sampling.reasoning": True}), "why").completion == "bread"


def test_settings_give_what_they_give_in_a_job(mill, zoo, model_of):
    chat_model(mill, zoo)
    model, same = model_of(), {"frequency_penalty": 1.5, "presence_penalty": 0.5, "logit_bias": {70: 5.0}}
    plain = ask(model, "the mill", max_tokens=12).completion
    expected = mill.run(["the mill"], sampling=same | {"max_new_tokens": 12, "repetition_penalty": 1.3})["out_text"]
    assert [
        ask(model, "the mill", max_tokens=12, extra_body={"repetition_penalty": 1.3}, **same).completion
    ] == expected
    assert expected != [plain]
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}):
        assert ask(model, "the mill", max_tokens=12, temperature=2.0, **narrow).completion == plain
    stop = next(character for character in plain[3:] if character.isascii())
    stopped = ask(model, "the mill", max_tokens=12, stop_seqs=[stop])
    assert (stopped.completion, stopped.stop_reason) == (plain.partition(stop)[0], "stop")
    several = ask(model, "the mill", max_tokens=5, temperature=1.0, num_choices=3)
    assert len({choice.message.text for choice in several.choices}) == 3 and several.usage.output_tokens == 15
    fields = {"properties": {"wet": JSONSchema(type="boolean")}, "required": ["wet"], "additionalProperties": False}
    schema = ResponseSchema(name="sack", json_schema=JSONSchema(type="object", **fields))
    assert json.loads(ask(model, "the mill", response_schema=schema).completion) in ({"wet": True}, {"wet": False})
    with pytest.raises(JobError, match=r"^stop_seqs: "):
        ask(model, "the mill", response_schema=schema, stop_seqs=["}"])


def test_the_end_of_the_context_is_model_length(mill, zoo, model_of):
    tokenizer = chat_model(mill, zoo)
    model, endless = model_of(), {"logit_bias": {tokenizer.eos_token_id: -100}}
    filled = ask(model, " mill" * 1750, **endless)
    assert (filled.stop_reason, filled.usage.total_tokens) == ("model_length", 2048)
    assert filled.usage.output_tokens > 256
    assert ask(model, " mill" * 2100).stop_reason == "model_length"


def test_each_setting_is_honoured_or_refused_by_name(mill, zoo, model_of):
    chat_model(mill, zoo)
    refused = {
        "best_of": 2, "prompt_logprobs": 1, "fallback_models": ["other"], "verbosity": "low", "effort": "low",
        "reasoning_mode": "pro", "reasoning_summary": "concise", "extra_headers": {"a": "b"}, "modalities": ["image"],
        "reasoning_effort": "high", "reasoning_tokens": 5, "num_choices": 500, "top_p": 2.0, "logit_bias": {9999: 1},
        "top_logprobs": 9999, "extra_body": {"messages": []},
    }  # fmt: skip
    assert {*refused, *requests.PARAMETERS, *requests._LEFT_TO_INSPECT} == GenerateConfig.model_fields.keys()
    model = model_of()
    for name, value in refused.items():
        with pytest.raises(JobError, match=f"^{name}: "):
            ask(model, "the mill", **{name: value})
    with pytest.raises(JobError, match="type audio"):
        ask(model, [ChatMessageUser(content=[ContentAudio(audio="data:audio/wav;base64,AAAA", format="wav")])])
    with pytest.raises(JobError, match="leaves out the tools"):
        ask(model, "the mill", [grind()])
    assert ask(model, "the mill", max_tokens=1, best_of=1, reasoning_effort="none", reasoning_summary="auto").choices


def test_model_arguments_are_keys_of_a_job(mill, zoo, model_of):
    with pytest.raises(PrerequisiteError, match="no chat template"):
        model_of()
    chat_model(mill, zoo)
    assert model_of(**{"hardware.max_batch_rows": 5}).api.max_connections() == 10
    wrong = {"device": "-M: rowmill has no device", "hardware.thread": "hardware.thread", "base_url": "own providers"}
    for key, error in wrong.items():
        with pytest.raises(PrerequisiteError, match=error):
            model_of(**{key: "1"})


def test_at_level_batch_no_call_has_neighbours(mill, zoo, model_of, steps):
    chat_model(mill, zoo)
    model, config = model_of(**{"hardware.batching": "left_pad"}), GenerateConfig(max_tokens=3, logprobs=True)

    async def together():
        return await asyncio.gather(*(model.generate(text, config=config) for text in prompts(4)))

    found = [output.choices[0].logprobs for output in asyncio.run(together())]
    assert max(step["step_rows"] for step in steps) == 1
    assert found == [ask(model, text, max_tokens=3, logprobs=True).choices[0].logprobs for text in prompts(4)]


def test_a_cancelled_call_costs_no_other_and_is_withdrawn_if_it_waits(mill, zoo, model_of, steps, monkeypatch):
    chat_model(mill, zoo)
    model, config = model_of(), GenerateConfig(max_tokens=4)
    stepping, go_on, step = threading.Event(), threading.Event(), EngineCore._step

    def held(*arguments):
        stepping.set()
        go_on.wait()
        return step(*arguments)

    async def cancel_two():
        running = asyncio.create_task(model.generate("running", config=config))
        await asyncio.to_thread(stepping.wait)
        waiting, kept = (asyncio.create_task(model.generate(text, config=config)) for text in ("waiting", "kept"))
        (feeder,) = model.api._engine._feeders.values()
        await asyncio.to_thread(wait_until, lambda: feeder._arrived.qsize() == 2)
        await model.count_tokens("Both calls have their futures once this has passed through the same thread.")
        for task in (running, waiting):
            task.cancel()
        await asyncio.wait([running, waiting])
        go_on.set()
        return await kept

    monkeypatch.setattr(EngineCore, "_step", held)
    kept = asyncio.run(cancel_two())
    assert sum(steps, Counter())["tokens_generated"] == 8
    assert max(step["step_rows"] for step in steps) == 2
    assert kept.completion == ask(model, "kept", max_tokens=4).completion


def test_a_failure_of_the_engine_reaches_the_caller_and_the_next_call_starts_anew(mill, zoo, model_of, monkeypatch):
    chat_model(mill, zoo)
    model = model_of()

    def fail(*_):
        raise RunError("Workers keep failing")

    with monkeypatch.context() as patch, pytest.raises(RunError, match="keep failing"):
        patch.setattr(EngineCore, "_step", fail)
        ask(model, "the mill")
    assert ask(model, "the mill", max_tokens=2).usage.output_tokens == 2


def test_images_reach_a_model_that_takes_them(mill, zoo, model_of):
    row = next(row for row in vision_language.ROWS if row["image"])
    mill.model = vision_language.saved_model(zoo.root, "llava")
    images = []
    for name in row["image"]:
        data = base64.b64encode(vision_language.file_of(vision_language.PICTURES[name])).decode()
        images.append(ContentImage(image=f"data:image/png;base64,{data}"))
    chat = [ChatMessageUser(content=[*images, ContentText(text=row["prompt"])])]
    output = ask(model_of(dtype="float32"), chat, max_tokens=vision_language.NEW_TOKENS, logprobs=True)
    ((_, logprobs),) = vision_language.expected_of(mill.model, [row])
    assert [entry.logprob for entry in output.choices[0].logprobs.content] == pytest.approx(logprobs, abs=1e-3)
    chat_model(mill, zoo)
    with pytest.raises(JobError, match="takes none"):
        ask(model_of(), chat)


@pytest.mark.slow
def test_replicas_are_shared_replaced_and_ended(spawning_mill, zoo, model_of):
    chat_model(spawning_mill, zoo)
    model, twin = (model_of(**{"hardware.data_parallel": 2}) for _ in range(2))
    options = {"temperature": 1.0, "max_tokens": 8}
    expected = transcripts(samples_of(spawning_mill, model, prompts(4), generate(), **options))
    ask(twin, "the mill", max_tokens=1)
    first, second = replicas()

    def kill_with_calls_under_way():
        wait_until(lambda: all(feeder._running for feeder in model.api._engine._feeders.values()))
        first.kill()
        second.resume()

    first.suspend()
    second.suspend()
    threading.Thread(target=kill_with_calls_under_way, daemon=True).start()
    assert transcripts(samples_of(spawning_mill, model, prompts(4), generate(), **options)) == expected
    model.api.close()
    assert first not in replicas() and second in replicas() and len(replicas()) == 2
    asyncio.run(twin.api.aclose())
    assert not replicas()


@pytest.mark.slow
def test_the_command_finds_the_provider_and_leaves_no_process(spawning_mill, zoo):
    chat_model(mill := spawning_mill, zoo)
    mill.write(
        "own.py",
        """
        import psutil
        from inspect_ai import Task, task
        from inspect_ai.dataset import Sample
        from inspect_ai.solver import solver

        @solver
        def noting_children():
            async def solve(state, generate):
                state = await generate(state)
                state.metadata["children"] = [child.pid for child in psutil.Process().children()]
                return state
            return solve

        @task
        def own():
            return Task([Sample("the mill")], solver=noting_children())
        """,
    )
    command = [sys.executable, "-m", "inspect_ai", "eval", "own.py", "--ctl-server=false", "--log-dir=logs"]
    command += ["--model", f"rowmill/{mill.model}", "--max-tokens=5", "-M", "hardware.threads=1"]
    done = subprocess.run(command, cwd=mill.folder, capture_output=True, text=True)
    assert done.returncode == 0 and "DEBUG" not in done.stderr, done.stderr[-2000:]
    (sample,) = read_eval_log(next(mill.folder.glob("logs/*.eval"))).samples
    assert [sample.output.completion] == mill.run(["the mill"], sampling={"max_new_tokens": 5})["out_text"]
    (replica,) = sample.metadata["children"]
    assert not psutil.pid_exists(replica)
    refused = subprocess.run([*command, "-M", "device=cpu"], cwd=mill.folder, capture_output=True, text=True)
    said = refused.stdout + refused.stderr
    assert refused.returncode and "rowmill has no device" in said and "Traceback" not in said


@pytest.mark.slow
def test_the_entry_point_imports_nothing_more_of_rowmill():
    code = "import sys, rowmill.runner.inspect_provider; print(*(m for m in sys.modules if m.startswith('rowmill.')))"
    names = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, check=True).stdout
    assert sorted(names.split()) == ["rowmill.runner", "rowmill.runner.inspect_provider"]
