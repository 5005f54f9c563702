from rowmill.runner.execute.messages import ProgressUpdate
from rowmill.runner.execute.progress import Progress
from rowmill.runner.execute.ray import cores_each, room_for


def test_every_gpu_gets_a_replica_beside_a_large_head():
    nodes = [{"CPU": 16}, {"CPU": 16, "GPU": 4}]
    assert cores_each(nodes, "cuda", 1, replicas=4, max_cores=8) == 4
    assert [room_for(nodes, "cuda", 1, cores) for cores in (4, 8)] == [4, 2]
    assert cores_each(nodes, "cpu", 1, replicas=4, max_cores=8) == 8


def test_the_time_left_counts_only_rows_that_need_the_model():
    progress = Progress(1100, "")
    progress.update(ProgressUpdate(asked=100, computed=40, reusable=1000))
    assert progress.rows_to_compute == 60
    progress = Progress(1100, "")
    progress.update(ProgressUpdate(settled=900, reusable=1000))
    assert progress.rows_to_compute == 100
