import json

import pytest

from rowmill.schemas import JobError, load_job
from rowmill.schemas.loader import jobs_of, stored_job
from rowmill.schemas.public import job_file_text, public_settings

MINIMAL = "input: {uri: in.jsonl}\nmodel: {uri: org/name}\noutput: {uri: out}\n"
SERVER = "episode: {mcp: [{command: [python, server.py, 8080], env: {KEY: hunter, DEBUG: true}}]}"


@pytest.fixture
def load(tmp_path):
    def load(text="", *overrides):
        (tmp_path / "job.yaml").write_text(MINIMAL + text)
        return load_job(tmp_path / "job.yaml", overrides)

    return load


def test_a_job_without_an_episode_stores_none(load):
    job = load()
    assert not job.episode.is_set
    assert "episode" not in job.model_dump() | public_settings(job) | json.loads(job.model_dump_json())


def test_paths_start_from_where_they_were_written(load, tmp_path, monkeypatch):
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    episode = load("episode: {tools: [a.py, 'lib/b.py:find']}", "episode.environment=shop.py:Shop").episode
    assert episode.tools == (f"{tmp_path}/a.py", f"{tmp_path}/lib/b.py:find")
    assert episode.environment == f"{here}/shop.py:Shop"
    assert load("", "episode.tools=a.py").episode.tools == (f"{here}/a.py",)
    (server,) = load(SERVER, "episode.mcp.0.shared=true").episode.mcp
    assert (server.command, server.cwd, server.shared) == (("python", "server.py", "8080"), str(tmp_path), True)
    first, second = load("", "episode.mcp=[{command: 'python \"a b.py\"'}, {command: [x], cwd: lib}]").episode.mcp
    assert (first.command, first.cwd, second.cwd) == (("python", "a b.py"), str(here), f"{here}/lib")


def test_the_users_system_message_is_text(load):
    user = load("", "episode.user.system={{ goal }} for ${price} {{ unit }}").episode.user
    assert (user.system, user.turns) == ("{{ goal }} for ${price} {{ unit }}", 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("episode: {tools: a.py}\ntask: {kind: embed}", "job.yaml:4: episode: it is for the task generate"),
        ("episode: {user: {system: x}, user_turns_column: t}", "episode.user: the user's turns already"),
        ("episode: {max_turns: 3}", "episode.max_turns: it limits an episode"),
        ("episode: {timeout: 3}", "episode.timeout: it limits an episode"),
        ("episode: {tools: a.py, timeout: 0}", "episode.timeout: it should be greater than 0"),
        ("episode: {user: {system: x, turns: 0}}", "episode.user.turns: it should be greater"),
        ("episode: {tools: a.py}\nprompt: {tools: t.json}", "prompt.tools: the episode brings its own"),
        ("episode: {environment: 'a.py:A'}\nprompt: {tools_column: t}", "prompt.tools_column: the episode brings"),
        ("episode: {user_turns_column: t}\nprompt: {chat: false}", "prompt.chat: an episode is a chat"),
        ("episode: {tools: a.py}\nprompt: {tokens_column: t}", "prompt.tokens_column: an episode is a chat"),
        ("episode: {tools: tools.json}", "episode.tools.0: it should name a Python file"),
        ("episode: {environment: shop.py}", "episode.environment: it should name a file and a function"),
        ("episode: {mcp: {command: [x]}}", "episode.mcp: it should be a list"),
        ("episode: {mcp: [{command: []}]}", "episode.mcp.0.command: it should have at least 1"),
        ("episode: {mcp: [{comand: [x]}]}", "Did you mean 'command'?"),
        ("episode: {tool: a.py}\nsteps: {a: {}}", "episode.tool: unknown key"),
        ("steps: {a: {sql: x, episode: {tools: a.py}}}", "it does not apply to a step with `sql`"),
    ],
)
def test_refusals(load, text, message):
    with pytest.raises(JobError) as error:
        load(text)
    assert message in str(error.value)


def test_a_batch_file_takes_no_episode(load):
    with pytest.raises(JobError, match="each line of a batch file is one request"):
        load("episode: {tools: a.py}", "input.format=openai_batch")


def test_steps_inherit_an_episode_where_it_can_apply(load, tmp_path):
    steps = "steps: {a: {}, b: {task: {kind: embed}}, c: {sql: x}, d: {episode: {tools: null}}}"
    episodes = [job.episode for job in jobs_of(load(f"episode: {{tools: a.py, max_turns: 3}}\n{steps}"))]
    assert [(episode.is_set, episode.max_turns) for episode in episodes] == [(True, 3), *[(False, 8)] * 3]
    first, second = jobs_of(load("episode: {max_turns: 3}\nsteps: {a: {}, b: {episode: {tools: b.py}}}"))
    assert (first.episode.is_set, second.episode.max_turns, second.episode.tools) == (False, 3, (f"{tmp_path}/b.py",))


def test_a_matrix_varies_the_tools(load, tmp_path):
    jobs = jobs_of(load("matrix: {episode.tools: [null, a.py, [a.py, b.py]]}"))
    assert [job.episode.tools for job in jobs] == [(), (f"{tmp_path}/a.py",), (f"{tmp_path}/a.py", f"{tmp_path}/b.py")]


def test_a_dict_holds_functions_and_classes():
    episode = {"tools": [json.dumps, "a.py"], "environment": json.JSONEncoder}
    job = load_job({"input": {"uri": "a"}, "model": {"uri": "m"}, "output": {"uri": "o"}, "episode": episode})
    assert job._callables == {job.episode.tools[0]: json.dumps, job.episode.environment: json.JSONEncoder}


def test_a_servers_variables_are_never_shown(load, monkeypatch):
    monkeypatch.setenv("TOKEN", "open-sesame")
    job = load(SERVER, "episode.mcp.0.command.2=${oc.env:TOKEN}")
    assert job.episode.mcp[0].env == {"KEY": "hunter", "DEBUG": "true"}
    stored = job_file_text(job, public_settings(job))
    assert "hunter" not in stored + repr(job) and "open-sesame" not in stored


def test_a_stored_job_marks_all_that_it_would_run(load):
    settings = public_settings(load(SERVER, "episode.tools=a.py", "episode.environment=a.py:A"))
    job = stored_job(settings, [])
    assert job._stored_python == {*job.episode.tools, job.episode.environment, "python server.py 8080"}
    named = ["episode.tools=a.py", "episode.environment=a.py:A"]
    # The stored folder and variables could still change what the command does.
    assert stored_job(settings, [*named, "episode.mcp.0.command=[other]"])._stored_python == {"other"}
    assert not stored_job(settings, [*named, "episode.mcp=[{command: [python, server.py]}]"])._stored_python


def test_a_matrix_shows_no_variable_of_a_server(load):
    matrix = load(SERVER + "\nmatrix: {episode.mcp.0.env.KEY: [first-secret, second-secret]}")
    assert "secret" not in repr([(combination.name, combination.values) for combination in matrix.combinations])
