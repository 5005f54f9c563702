import pytest

from rowmill.runner.graph.embedders import Embedders
from rowmill.runner.graph.graph import JobGraph
from rowmill.runner.graph.stage import RunOptions
from rowmill.schemas import JobError, load_job
from tests.support.marks import slow_except


def embedding(model, source="input"):
    return {"from": source, "model": {"uri": f"org/{model}"}, "task": {"kind": "embed"}}


# `twice` has the vectors of two models, each in its own column.
STEPS = {"asked": embedding("a"), "same": embedding("a"), "other": embedding("b"), "twice": embedding("a", "other")}
CASES = [
    ({"sql": "select other_embedding as v from other"}, "v", True),
    ({"sql": "select * rename (other_embedding as v) from other"}, "v", True),
    ({"sql": "select other_embedding[1:4] as v from other"}, "v", True),
    ({"sql": "select other_embedding as same_embedding from other"}, "same_embedding", True),
    (
        {"sql": "select same_embedding from same union all select other_embedding from other"},
        "same_embedding",
        True,
    ),
    ({"sql": "from same union all from other"}, "same_embedding", True),
    ({"sql": "from twice"}, "other_embedding", True),
    ({"python": "f.py:f", "from": "other"}, "v", True),
    ({"python": "f.py:f", "from": "twice"}, "twice_embedding", False),
    ({"sql": "select same_embedding as v from same union all select asked_embedding from asked"}, "v", False),
    ({"sql": "select twice_embedding as v from twice"}, "v", False),
    ({"sql": "select *, twice_embedding as v from twice"}, "v", False),
    ({"sql": "from twice where other_embedding is not null"}, "twice_embedding", False),
    ({"sql": "from other"}, "vectors_of_the_input", False),
]


@pytest.mark.parametrize(
    ("step", "column", "is_refused"),
    slow_except(CASES[:1] + CASES[-4:-3], CASES),
)
def test_a_column_is_judged_by_the_steps_that_may_have_made_it(mill, step, column, is_refused):
    steps = STEPS | {"made": step, "copied": {"sql": "from made"}}
    graph = JobGraph.of(load_job(mill.job(["a"], "out", steps=steps)), RunOptions())
    try:
        embedders = Embedders([*graph.steps.values()], graph.reads)
        embedders.check_same_model("nearest", ("asked", "asked_embedding"), ("copied", column))
    except JobError as error:
        assert is_refused and "asked and other, which differ in model.uri" in str(error)
    else:
        assert not is_refused
