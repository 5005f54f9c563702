import pytest

from rowmill.runner.audit.dry_run import dry_run
from rowmill.schemas import JobError, load_job
from tests.support.inference_servers import mock_server, served
from tests.support.servers import free_port

CHOOSE = {"kind": "choose", "choices": ["1", "10"]}


def answer(text, reason="stop"):
    usage = {"prompt_tokens": 3, "completion_tokens": 2}
    return 200, {"choices": [{"message": {"content": text}, "finish_reason": reason}], "usage": usage}


def test_only_a_whole_reply_that_is_a_choice_counts(mill):
    replies = {"ten": answer("10"), "thought": answer("<think>1</think> 10"), "cut": answer("1", "length")}
    replies["free"] = answer("10, I think")
    rows, price = [{"prompt": text, "gold": "10"} for text in replies], {"input": 1e6, "output": 1e6}
    with mock_server(owner="vllm", fault=lambda _, text: replies.get(text.split()[0])) as mock:
        sections = served(mock.url, price=price) | {"task": CHOOSE, "metrics": [{"kind": "accuracy", "target": "gold"}]}
        run = mill.run(rows, "out", **sections)
        assert mill.run(rows[::-1], "out", **sections)["out_choice"] == run["out_choice"][::-1]
    assert (run["out_choice"], run["out_choice_index"]) == (["10", "10", None, None], [1, 1, None, None])
    assert (run.error_codes[2:], run["out_cost"]) == (["cut_short", "bad_output"], [5] * 4)
    assert run.result.metrics[0]["value"] == 0.5 and "out_choice_probabilities" not in run.table.column_names
    assert [body["structured_outputs"] for _, _, body, _ in mock.seen] == [{"choice": ["1", "10"]}] * 4
    assert 'ten\n\nAnswer with exactly one of these: "1", "10"' in mock.texts


def test_the_limit_on_tokens_can_be_lowered(mill):
    with mock_server(owner="vllm", fault=lambda *_: answer("1")) as mock:
        mill.run(["one"], task=CHOOSE, sampling={"max_new_tokens": 5}, **served(mock.url))
    assert [body["max_tokens"] for _, _, body, _ in mock.seen] == [5]


def test_each_row_has_its_own_choices(mill):
    rows = [{"prompt": "a", "options": options} for options in (["x", "y"], ["y", "x"])]
    with mock_server(fault=lambda *_: answer('{"choice": "y"}')) as mock:
        run = mill.run(rows, task={"kind": "choose", "choices_column": "options"}, **served(mock.url))
    assert run["out_choice_index"] == [1, 0]


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"prompt": {"chat": False}}, "prompt.chat: a server can choose only"),
        ({"task": CHOOSE | {"length_normalize": True}}, "task.length_normalize"),
        ({"task": CHOOSE | {"delimiter": " "}}, "task.delimiter"),
        ({"metrics": [{"kind": "accuracy", "target": "prompt", "length_normalize": True}]}, "0.length_normalize"),
    ],
)
def test_plan_refuses_what_needs_probabilities(mill, sections, message):
    job = mill.job(["a"], **served(f"http://127.0.0.1:{free_port()}") | {"task": CHOOSE} | sections)
    with pytest.raises(JobError, match=message):
        dry_run(load_job(job))
