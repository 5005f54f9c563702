from itertools import pairwise

from rowmill.runner.audit.dry_run import describe_dry_run, dry_run
from rowmill.schemas import load_job
from tests.support.inference_servers import mock_server


def test_a_sample_from_all_over_the_input_is_scaled_up(mill, monkeypatch):
    rows = [f"row {number:04}" for number in range(800)]
    with mock_server() as mock:
        # A clock on which each request takes a minute.
        monkeypatch.setattr("rowmill.runner.audit.estimate.monotonic", lambda: 1 + 60 * len(mock.seen))
        server = {"urls": mock.url, "concurrency": 8}
        job = mill.job(
            rows, "out", hardware={"backend": "server", "accelerator": None, "threads": None, "server": server}
        )
        found = dry_run(load_job(job), measure=True)
    taken = sorted(map(rows.index, mock.texts))
    assert [start + 1 for start in taken[::2]] == taken[1::2]
    assert max(later - start for start, later in pairwise([0, *taken[::2], 800])) <= 128
    assert (found["estimate"]["sample_rows"], found["estimate"]["seconds"]) == (16, 800 * 60)
    assert "duration  about 13:20:00" in describe_dry_run(found)
    assert not (mill.folder / "out").exists()


def test_the_largest_row_is_in_the_sample(mill):
    rows = [f"{number}" for number in range(100, 199)] + ["the mill " * 40]
    found = dry_run(load_job(mill.job(rows, hardware={"max_batch_rows": 4, "data_parallel": 1})), measure=True)[
        "estimate"
    ]
    assert found["sample_rows"] == 9 and found["seconds"] > found["sample_seconds"] > 0
    assert found["memory_bytes"] > 10**8
