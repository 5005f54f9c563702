"""Workers as actors on a Ray cluster. Only the parent reads the input and writes the output."""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any

from rowmill.backends.devices import Machine
from rowmill.backends.model.facts import ModelFacts
from rowmill.backends.model.sources import ModelSources
from rowmill.backends.route import choose_route, find_machine
from rowmill.backends.torch.route import CORES_PER_REPLICA
from rowmill.backends.torch.verdicts import cuda_verdict
from rowmill.backends.types.route import Route
from rowmill.runner.executors.local import WORKER_DEFAULTS
from rowmill.runner.executors.replica import Died, Started, serve
from rowmill.runner.executors.supervisor import Executor, Worker
from rowmill.schemas.errors import JobError, RowmillError, RunError, describe
from rowmill.schemas.hardware import Hardware
from rowmill.schemas.job import Dtype, Job

_RESOURCES = {"cuda": "GPU", "tpu": "TPU"}
_PLACEMENT_SECONDS = 900


def _connect() -> Any:
    try:
        import ray
    except ImportError:
        raise JobError("hardware.executor: Ray is not installed. Install rowmill with its `ray` extra.") from None
    if not ray.is_initialized():
        handler = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(log_to_driver=False, logging_level="ERROR", include_dashboard=False)
        except Exception as error:
            raise RunError(f"Cannot reach Ray: {describe(error)}. Check RAY_ADDRESS and the cluster.") from None
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray's own would not save finished rows.
    return ray


def _needs(accelerator: str, devices: int, cores: float) -> dict[str, Any]:
    return {
        "num_cpus": cores,
        "num_gpus": devices if accelerator == "cuda" else 0,
        "resources": {"TPU": devices} if accelerator == "tpu" else {},
    }


def _or_its_error(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except RowmillError as error:
        return error


def _on_a_node(accelerator: str, devices: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """The parent may have no accelerator. Asking also makes an autoscaler start a node."""
    ray = _connect()
    task = ray.remote(max_calls=1, **_needs(accelerator, devices, 1))(_or_its_error)
    try:
        found = ray.get(task.remote(function, *arguments), timeout=_PLACEMENT_SECONDS)
    except (ray.exceptions.RayError, TimeoutError) as error:
        raise RunError(
            f"Ray ran nothing on a {accelerator} node: {describe(error)}. Check that one is free and has rowmill."
        ) from None
    if isinstance(found, RowmillError):
        raise found
    return found


class _Actor:
    def __init__(self, hardware: Hardware) -> None:
        os.environ.update(WORKER_DEFAULTS | dict(os.environ))
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        self._outbox: SimpleQueue[Any] = SimpleQueue()
        self._outbox.put(Started(find_machine(hardware)))
        threading.Thread(
            target=lambda: serve(self._outbox.put, self._inbox.get, self._inbox.get()), daemon=True
        ).start()

    def put(self, message: Any) -> None:
        self._inbox.put(message)

    def take(self) -> list[Any]:
        return [self._outbox.get(), *(self._outbox.get() for _ in range(self._outbox.qsize()))]


class _ActorWorker:
    def __init__(self, hardware: Hardware, needs: dict[str, Any], report: Callable[[Worker, Any], None]) -> None:
        self._ray = _connect()
        self._actor = self._ray.remote(_Actor).options(max_concurrency=2, **needs).remote(hardware)
        threading.Thread(target=self._read, args=[report], daemon=True).start()

    def send(self, message: Any) -> None:
        self._actor.put.remote(message)

    def stop(self) -> None:
        with suppress(self._ray.exceptions.RayError):
            self._ray.kill(self._actor)

    def _read(self, report: Callable[[Worker, Any], None]) -> None:
        try:
            while True:
                for message in self._ray.get(self._actor.take.remote()):
                    report(self, message)
        except Exception as error:
            report(self, Died(f"was lost ({type(error).__name__})"))


class RayExecutor(Executor):
    @classmethod
    def machine(cls, job: Job) -> Machine:
        ray = _connect()
        accelerator: str = job.hardware.accelerator
        if accelerator == "auto":
            accelerator = next((name for name, own in _RESOURCES.items() if own in ray.cluster_resources()), "cpu")
        hardware = job.hardware.model_copy(update={"accelerator": accelerator})
        found = _on_a_node(accelerator, hardware.tensor_parallel, find_machine, hardware)
        largest = max(node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"])
        return replace(found, cores=max(1, min(found.cores, int(largest))))

    @classmethod
    def route(cls, job: Job, facts: ModelFacts, dtype: Dtype, machine: Machine) -> Route:
        """Each actor is one replica, and sees only its own devices."""
        hardware, cluster = job.hardware, _connect().cluster_resources()
        threads = min(machine.cores, CORES_PER_REPLICA) if hardware.threads == "auto" else hardware.threads
        if hardware.data_parallel != "auto":
            replicas = hardware.data_parallel
        elif machine.accelerator == "cpu":
            replicas = max(1, int(cluster["CPU"] // threads))
        else:
            replicas = max(1, int(cluster[_RESOURCES[machine.accelerator]] // hardware.tensor_parallel))
        alone = hardware.model_copy(update={"data_parallel": 1, "threads": threads})
        self_test = partial(_on_a_node, "cuda", 1, cuda_verdict)
        route = choose_route(job.model_copy(update={"hardware": alone}), facts, dtype, machine, self_test)
        if route.level == "row" and hardware.threads == "auto":
            threads = max(1, min(threads, int(cluster["CPU"] // replicas)))
        return replace(
            route, devices=route.devices * replicas, limits=route.limits.model_copy(update={"threads": threads})
        )

    def model_for_workers(self, sources: ModelSources) -> ModelSources:
        return sources

    def start(self, route: Route, report: Callable[[Worker, Any], None]) -> Worker:
        accelerator, hardware = route.accelerator, self.job.hardware
        share = max(1, int(_connect().cluster_resources().get("CPU", 1) // len(route.devices)))
        needs = _needs(accelerator, hardware.tensor_parallel, min(route.limits.threads, share))
        return _ActorWorker(hardware.model_copy(update={"accelerator": accelerator}), needs, report)
