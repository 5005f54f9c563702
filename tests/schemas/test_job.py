from pathlib import Path

import jsonschema
import pytest
import yaml

from rowmill.schemas import Job
from rowmill.schemas.loader import job_file_schema
from tests.job_reference import PAGE, current_page, settings

EXAMPLES = sorted((Path(__file__).parents[2] / "jobs").glob("*.yaml"))


def test_every_setting_is_described():
    assert [key for key, _, description in settings(Job) if not description] == []


def test_the_job_reference_is_current():
    """The page doubles as a snapshot: a key or default that changes shows in its diff."""
    assert PAGE.read_text() == current_page(), "run `make docs`"


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_the_json_schema_takes_the_examples(example):
    assert not list(jsonschema.Draft202012Validator(job_file_schema()).iter_errors(yaml.safe_load(example.read_text())))


@pytest.mark.parametrize("job", [{"sampling": {"temprature": 1}}, {"sampling": {"n": 0}}, {"model": {"dtype": "f8"}}])
def test_the_json_schema_catches_mistakes(job):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(job, job_file_schema())
