"""Few-shot prompts."""

import pytest

from rowmill.schemas import JobError

EXAMPLES = [{"q": f"q{n}", "a": n, "subject": "xy"[n % 2]} for n in range(20)]


def prompt(mill, template="{{ q }}=", examples=EXAMPLES, **settings):
    mill.write_rows(examples, "shots.jsonl")
    own = {"uri": "shots.jsonl", "count": 2, "template": "{{ q }}={{ a }}", "separator": "; "}
    return {"template": template, "examples": own | settings}


def test_the_first_examples_go_before_the_prompt_but_never_the_row_itself(mill):
    assert mill.prompts([{"q": "new"}, {"q": "q0"}], prompt=prompt(mill)) == ["q0=0; q1=1; new=", "q1=1; q2=2; q0="]


def test_examples_that_match_the_row_where_the_template_wants_them(mill):
    rows = [{"q": "new", "subject": subject} for subject in "xyz"]
    settings = prompt(mill, "{{ subject }}: {{ examples }}{{ q }}=", match_column="subject")
    assert mill.prompts(rows, prompt=settings) == ["x: q0=0; q2=2; new=", "y: q1=1; q3=3; new="]
    assert mill.run(rows, prompt=settings).error_codes == [None, None, "too_few_examples"]


def test_a_seed_draws_the_same_examples_for_every_row(mill):
    first, again, other = (mill.prompts([{"q": "a"}, {"q": "b"}], prompt=prompt(mill, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other
    assert first[0][:-2] == first[1][:-2] != "q0=0; q1=1; "


def test_an_edited_example_is_noticed(mill):
    mill.run([{"q": "a"}], "out", prompt=prompt(mill))
    with pytest.raises(JobError, match="examples' text was"):
        mill.run([{"q": "a"}], "out", prompt=prompt(mill, examples=[{"q": "edited", "a": 0}, *EXAMPLES[1:]]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"count": 21}, "there are only 20"),
        ({"uri": "none.csv"}, "matches no"),
        ({"match_column": "a"}, "no column 'a'"),
    ],
)
def test_refusals(mill, settings, message):
    with pytest.raises(JobError, match=rf"prompt\.examples.*{message}"):
        mill.run([{"q": "a"}], prompt=prompt(mill, **settings))
