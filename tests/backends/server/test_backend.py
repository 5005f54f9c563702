import os
import threading

import pytest

from benchmarks.peers.gguf_export import write_gguf
from rowmill.runner.audit.verify import verify
from rowmill.schemas import JobError, RunError, retries
from tests.support.batch_files import HELLO, exported, lines
from tests.support.inference_servers import llama_server, mock_server, ollama, served, transformers_serve
from tests.support.marks import slow
from tests.support.models import SMOLLM2
from tests.support.servers import SECRET, free_port
from tests.support.texts import prompts

ROWS = [f"row {number}" for number in range(12)]
ANSWERS = [row.upper() for row in ROWS]


def test_lanes_stay_full_across_parts_and_prompts_come_in_order(mill):
    # A request is answered only when four are waiting, so a lane that idled would break the barrier.
    barrier, rows = threading.Barrier(4, timeout=20), [f"row {number * 7 % 24:02}" for number in range(24)]

    def wait(*_):
        barrier.wait()

    with mock_server(fault=wait) as mock:
        run = mill.run(rows, **served(mock.url), output={"rows_per_part": 6})
    assert (run["out_text"], mock.max_in_flight, len(mock.seen)) == ([row.upper() for row in rows], 4, 24)
    assert (run.result.reproducibility, run["out_prompt_tokens"][0], run.manifest["generated_tokens"]) == (
        "none",
        6,
        48,
    )
    with mock_server() as mock:
        mill.run(rows, **served(mock.url, concurrency=1))
    assert mock.texts == sorted(rows)


@pytest.mark.parametrize("fault", [429, 500, "silence", "half", "junk"])
def test_passing_faults_cost_no_row(mill, fault):
    with mock_server(fault=lambda number, _: fault if number in (0, 1, 5, 9) else None) as mock:
        run = mill.run(ROWS, **served(mock.url, timeout=1))
    assert run["out_text"] == ANSWERS and run.result.counters["retries"] >= 4


@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_is_honoured(mill, status):
    with mock_server(fault=lambda number, _: None if number else status, retry_after="0.5") as mock:
        mill.run(ROWS[:2], **served(mock.url, concurrency=1))
    assert mock.seen[1][0] - mock.seen[0][0] >= 0.5


@pytest.mark.parametrize("fault", [slow(429), 500, slow("silence"), "half"])
def test_a_server_that_goes_down_fails_the_run_and_loses_nothing(mill, fault):
    with (
        mock_server(fault=lambda number, _: fault if number >= 5 else None) as mock,
        pytest.raises(RunError, match="No server is working"),
    ):
        mill.run(ROWS, "out", **served(mock.url, timeout=0.5, retries=1))
    with mock_server() as mock:
        run = mill.run(ROWS, "out", **served(mock.url))
    assert (run["out_text"], len(mock.seen), run["out_prompt_tokens"]) == (ANSWERS, 7, list(map(len, ROWS)))


def test_other_servers_take_over(mill):
    with mock_server(fault=lambda *_: 500) as bad, mock_server() as one, mock_server() as two:
        run = mill.run(ROWS, **served(f"http://127.0.0.1:{free_port()}", bad.url, one.url, two.url, concurrency=2))
    assert run["out_text"] == ANSWERS and bad.seen and one.seen and two.seen


def test_a_rows_own_failure_is_its_error(mill):
    faults = {"row 0": 400, "row 5": 500}
    with mock_server(fault=lambda _, text: faults.get(text)) as mock:
        run = mill.run(ROWS, "out", **served(mock.url))
        assert {at: code for at, code in enumerate(run.error_codes) if code} == {0: "server_refused", 5: "server_error"}
        faults.clear()
        assert mill.run(ROWS, "out", retry_errors=True, **served(mock.url)).result.errors == {"server_refused": 1}


@pytest.mark.parametrize(("status", "message"), [(400, "whatever the row"), (401, "api_key_env"), (404, "their-model")])
def test_a_refused_job_is_no_row_error(mill, status, message):
    with mock_server(fault=lambda *_: status) as mock, pytest.raises(JobError, match=message):
        mill.run(ROWS, **served(mock.url))


@pytest.mark.slow
def test_the_command_keeps_the_key_to_itself(spawning_mill):
    mill, environment = spawning_mill, os.environ | {"KEY": SECRET}
    with mock_server(fault=lambda _, text: 400 if text == "row 1" else None) as mock:
        done = mill.command("run", mill.job(ROWS, "out", **served(mock.url, api_key_env="KEY")), env=environment)
        assert done.returncode == 3 and {key for *_, key in mock.seen} == {f"Bearer {SECRET}"}
    files = [path.read_bytes() for path in (mill.folder / "out").rglob("*") if path.is_file()]
    assert (
        not any(SECRET.encode() in data for data in [*files, done.stderr.encode()]) and "no, Bearer ***" in done.stderr
    )
    down = mill.command("run", mill.job(ROWS, "down", **served(mock.url, retries=1)))
    assert down.returncode == 1 and "cannot be reached" in down.stderr and not list(mill.folder.glob("down/data/*"))


@pytest.mark.parametrize(
    ("owner", "sent"),
    [
        (
            "vllm",
            {"repetition_penalty": 1.2, "top_k": -1, "min_p": 0, "structured_outputs": {"choice": ["ROW 0", "b"]}},
        ),
        (
            "llamacpp",
            {
                "repeat_penalty": 1.2,
                "repeat_last_n": -1,
                "top_k": -1,
                "min_p": 0,
                "grammar": 'root ::= "ROW 0" | "b"',
                "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
            },
        ),
    ],
)
def test_settings_are_sent_by_the_servers_names_and_checked(mill, owner, sent):
    sampling = {"temperature": 0.5, "repetition_penalty": 1.2, "choices": ["ROW 0", "b"], "n": 2}
    with mock_server(owner=owner) as mock:
        run = mill.run(ROWS[:2], sampling=sampling, prompt={"chat": False}, **served(mock.url, concurrency=1))
    bodies = [body for _, _, body, _ in mock.seen]
    assert len({body.pop("seed") for body in bodies}) == 4
    assert (
        bodies[0] == {"model": "their-model", "prompt": "row 0", "max_tokens": 8, "temperature": 0.5, "top_p": 1} | sent
    )
    assert (run.error_codes, run["out_text"][2]) == ([None, None, "bad_output", "bad_output"], "ROW 1")


def test_embeddings_batch_files_and_verify(mill):
    with mock_server() as mock:
        embedded = mill.run(["ab"], task={"kind": "embed"}, **served(mock.url))
        assert (embedded["out_embedding"], embedded.table["out_embedding"].type.list_size) == ([[2, 0.5, 1]], 3)
        batch = mill.run(
            lines({"messages": HELLO}, {"prompt": ["a", "b"]}), input={"format": "openai_batch"}, **served(mock.url)
        )
        assert [each["text"] for each in exported(batch)[1]["response"]["body"]["choices"]] == ["A", "B"]
        assert [verify(str(run.folder), 9, 0, ())["problems"] for run in (embedded, batch)] == [[], []]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": {"kind": "score"}}, "not score"),
        ({"prompt": {"overflow": "truncate_left"}}, "prompt.overflow: a server cannot"),
        ({"hardware": {"backend": "server"}}, "hardware.server: it is required"),
        ({"hardware": served("http://127.0.0.1")["hardware"] | {"threads": 2}}, "hardware.threads: the server decides"),
        (served("127.0.0.1:8000"), "must start with http"),
        (served("http://127.0.0.1", api_key_env="NO_SUCH_KEY"), "no variable of that name"),
    ],
)
def test_refusals(mill, settings, message):
    with pytest.raises(JobError, match=message):
        mill.run(ROWS, **served(f"http://127.0.0.1:{free_port()}") | settings)


@pytest.mark.slow
def test_transformers_serve_gives_the_local_texts(mill, zoo):
    mill.model, rows = zoo.folder("llama", tokenizer={"chat": True}), prompts(6)
    with transformers_serve(mill.model) as url:
        for chat in (True, False):
            local, run = (
                mill.run(rows, prompt={"chat": chat}, **own) for own in ({}, served(url, model=str(mill.model)))
            )
            # The server drops characters that are cut short.
            assert [text.replace("\ufffd", "") for text in run["out_text"]] == [
                text.replace("\ufffd", "") for text in local["out_text"]
            ]
            assert run["out_prompt_tokens"] == local["out_prompt_tokens"]


@pytest.mark.skipif(not os.environ.get("ROWMILL_TEST_SERVICES"), reason="make test-services runs it")
def test_llama_cpp(mill, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_WAIT", 0.5)  # It answers 503 until it has loaded.
    rows, file = (
        [f"What is the capital of {land}?" for land in ("France", "Japan", "Peru")],
        write_gguf(SMOLLM2, mill.folder / "a.gguf"),
    )
    schema = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 12}}, "required": ["city"]}
    local = mill.run(rows, model={"uri": SMOLLM2})
    with llama_server(file) as url:
        run = mill.run([*rows, "word " * 3000], sampling={"logprobs": True}, **served(url))
        assert (run["out_text"][:3], run.error_codes[3]) == (local["out_text"], "server_refused")
        assert run["out_logprob"][:3] == pytest.approx(local["out_logprob"], abs=0.05)
        for chat in (True, False):
            settings = served(url) | {"prompt": {"chat": chat}}
            typed = mill.run(
                rows, sampling={"json_schema": schema, "max_new_tokens": 60, "temperature": 0.5}, **settings
            )
            assert all(row["city"] for row in typed["out_json"])
            assert set(mill.run(rows, sampling={"choices": ["yes", "nö"]}, **settings)["out_text"]) <= {"yes", "nö"}
        asked = {"kind": "choose", "choices": ["Cairo", "Lima", "Madrid", "Paris", "Rome", "Tokyo"]}
        chosen = mill.run(rows, task=asked, **served(url))
        assert (chosen["out_choice"][:2], chosen.error_codes) == (["Paris", "Tokyo"], [None] * 3)
        for sections in (
            {"rows": [{"messages": [{"role": "user", "content": rows[0]}, {"role": "assistant", "content": "It is"}]}]},
            {"rows": [f"Repeat this: {'mill ' * 3}{'. ' * 80}"], "sampling": {"repetition_penalty": 1.5}},
        ):
            here = mill.run(model={"uri": SMOLLM2}, **sections)
            assert mill.run(**served(url), **sections)["out_text"] == here["out_text"]
    with llama_server(file, "--embeddings", "--pooling", "last") as url:
        assert len(mill.run(rows, task={"kind": "embed"}, **served(url))["out_embedding"][0]) == 576


@pytest.mark.skipif(not os.environ.get("ROWMILL_TEST_SERVICES"), reason="make test-services runs it")
def test_ollama(mill):
    rows = [f"What is the capital of {land}?" for land in ("France", "Japan", "Peru")]
    template = (
        "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
    )
    chat, schema = {"system": "Answer in brief."}, {"properties": {"city": {"type": "string", "maxLength": 12}}}
    with ollama(write_gguf(SMOLLM2, mill.folder / "a.gguf"), "their-model", template) as url:
        for sections in (
            {"prompt": chat, "sampling": {"max_new_tokens": "auto"}},
            {"prompt": {"chat": False}},
            {"prompt": chat, "sampling": {"stop": " is"}},
            {"prompt": chat, "sampling": {"temperature": 5, "top_k": 1}},
        ):
            here, run = (mill.run(rows, **own, **sections) for own in ({"model": {"uri": SMOLLM2}}, served(url)))
            for column in ("out_text", "out_prompt_tokens", "out_error"):
                assert run[column] == here[column]
        # Left to itself, it would cut this prompt to its context and answer.
        assert mill.run([*rows, "word " * 3000], **served(url)).error_codes == [None] * 3 + ["server_refused"]
        sampling = {"json_schema": schema | {"type": "object", "required": ["city"]}, "max_new_tokens": 60}
        assert all(row["city"] for row in mill.run(rows, sampling=sampling, **served(url))["out_json"])
        assert set(mill.run(rows, sampling={"choices": ["yes", "nö"]}, **served(url))["out_text"]) <= {"yes", "nö"}
