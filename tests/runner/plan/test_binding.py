import pyarrow as pa
import pytest

from rowmill.runner.plan.binding import bind
from rowmill.schemas import JobError, load_job


@pytest.mark.parametrize("task", [{"kind": "generate"}, {"kind": "score"}, {"kind": "choose", "choices": ["a", "b"]}])
def test_it_gives_the_output_schema_without_input_or_model(mill, task):
    nowhere = {"input": {"uri": "missing"}, "model": {"uri": "./missing"}}
    binding = bind(load_job(mill.job(task=task, **nowhere)), pa.schema({"prompt": pa.string()}))
    assert binding.output_schema == mill.run(["a mill"], task=task).table.schema


def test_a_later_job_is_checked_against_an_earlier_ones_columns(mill):
    first = bind(load_job(mill.job()), pa.schema({"prompt": pa.string()}))
    with pytest.raises(JobError, match="Did you mean 'out_text'"):
        bind(load_job(mill.job(prompt={"template": "{{ out_txt }}"})), first.output_schema)
