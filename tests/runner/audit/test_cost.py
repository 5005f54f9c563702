"""The range that `plan` gives, against what the rows then cost."""

from rowmill.runner.audit.dry_run import describe_dry_run, dry_run
from rowmill.schemas import load_job
from tests.support.inference_servers import mock_server, served
from tests.support.mill import read_output

PRICE = {"input": 1e6, "output": 1e7}
ROWS = [f"This is the text of ticket {number}. " * 20 for number in range(6)]


def planned(mill, mock, rows, **sections):
    sent, plan = len(mock.seen), dry_run(load_job(mill.job(rows, "out", **sections)))
    assert len(mock.seen) == sent
    return plan


def test_the_range_holds_the_rows_that_are_left(mill):
    with mock_server() as mock:
        sections = served(mock.url, price=PRICE)
        whole = planned(mill, mock, ROWS, **sections)["cost"]
        in_batch = planned(mill, mock, ROWS, **served(mock.url, price=PRICE, batch=True))["cost"]
        paid = sum(mill.run(ROWS[:4], "out", **sections)["out_cost"])
        rest = planned(mill, mock, ROWS, **sections)
        assert planned(mill, mock, ROWS[:4], **sections)["cost"]["high"] == 0
    assert paid / 10 < whole["low"] * 4 / 6 < paid < whole["high"] * 4 / 6 < 2 * paid
    assert (3 * rest["cost"]["high"], 2 * in_batch["high"]) == (whole["high"], whole["high"])
    assert f"price     from {whole['low'] / 3:,.2f} to {whole['high'] / 3:,.2f}" in describe_dry_run(rest)


def test_steps_without_input_yet_say_what_is_assumed(mill):
    steps = {
        "draft": {"sampling": {"n": 2, "temperature": 1}},
        "judge": {"prompt": {"template": "Judge {{ draft_text }}"}},
        "some": {"sql": "select prompt from judge where draft_sample_index = 0"},
        "vector": {"task": {"kind": "embed"}, "sampling": None},
        "near": {"sql": "select array_cosine_similarity(vector_embedding, vector_embedding) as same from vector"},
    }
    with mock_server() as mock:
        sections = served(mock.url, price=PRICE)
        plan = planned(mill, mock, ROWS, steps=steps, **sections)
        mill.steps(ROWS, steps, **sections)
        assert planned(mill, mock, ROWS, steps=steps, **sections)["cost"]["high"] == 0
    costs = {name: step["cost"] for name, step in plan["steps"].items() if "cost" in step}
    for name, cost in costs.items():
        paid = sum(read_output(mill.folder / "out" / name)[f"{name}_cost"].to_pylist())
        assert cost["low"] <= paid <= cost["high"] < 5 * paid
    assert plan["cost"]["high"] == sum(costs[name]["high"] for name in ("draft", "judge", "vector"))
    text = describe_dry_run(plan)
    assert text.count("is taken as 12 rows") == 2 and text.count("may give fewer rows, or more") == 1


def test_a_step_after_a_search_is_taken_to_have_k_rows_for_each_query(mill):
    steps = {
        "asked": {"task": {"kind": "embed"}, "sampling": None, "input": {"limit": 2}},
        "pieces": {"task": {"kind": "embed"}, "sampling": None, "from": "input"},
        "top": {"nearest": {"queries": "asked", "corpus": "pieces", "k": 5}},
        "judge": {"prompt": {"template": "{{ prompt }} {{ top_prompt }}"}},
    }
    with mock_server() as mock:
        sections = served(mock.url, price=PRICE)
        plan = planned(mill, mock, ROWS, steps=steps, **sections)["steps"]["judge"]
        paid = sum(mill.steps(ROWS, steps, **sections).table()["judge_cost"].to_pylist())
    assert "is taken as 10 rows" in describe_dry_run(plan) and 0 < paid <= plan["cost"]["high"]


def test_an_episodes_range_counts_every_turn(mill):
    with mock_server() as mock:
        sections = served(mock.url, price=PRICE) | {"episode": {"user": {"system": "Ask.", "turns": 2}, "max_turns": 3}}
        cost = planned(mill, mock, ["Hi"], **sections)["cost"]
        assert cost["low"] < sum(mill.run(["Hi"], "out", **sections)["out_cost"]) < cost["high"]
    assert len(mock.seen) == 5 and cost["high"] > 5 * 8 * 10


def test_a_matrix_pays_once_for_what_its_combinations_share(mill):
    steps = {"draft": {}, "edit": {}, "judge": {"prompt": {"column": "draft_text"}}}
    with mock_server() as mock:
        sections = served(mock.url, price=PRICE) | {"matrix": {"steps.judge.prompt.system": ["a", "b"]}}
        plan = planned(mill, mock, ROWS, steps=steps, **sections)
    first, second = plan["combinations"].values()
    assert [bool(step["cost"]["high"]) for step in second["steps"].values()] == [False, False, True]
    assert plan["cost"]["high"] == first["cost"]["high"] + second["cost"]["high"]


def test_a_priced_fallback_raises_only_the_high_figure_and_keeps_its_secrets(mill):
    with mock_server(fault=lambda _, text: 400 if text == ROWS[0] else None) as free, mock_server() as paid:
        server = {"urls": paid.url, "price": PRICE, "extra_body": {"token": "for-the-second"}}
        sections = served(free.url, extra_body={"api_key": "for-the-first"})
        sections["errors"] = {"fallback": [{"when": "server_refused", "hardware": {"server": server}}]}
        cost = planned(mill, free, ROWS, **sections)["cost"]
        run = mill.run(ROWS, "out", **sections)
        assert planned(mill, paid, ROWS, **sections)["cost"]["high"] == 0
    assert cost["low"] == 0 < len(ROWS) * run["out_cost"][0] < cost["high"] and "fallback.0" in cost["assumptions"][0]
    assert [(body["token"], "api_key" in body) for _, _, body, _ in paid.seen] == [("for-the-second", False)]
    assert not any(b"for-the-" in path.read_bytes() for path in run.folder.rglob("*") if path.is_file())
