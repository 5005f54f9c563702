"""Workers and replicas on a Ray cluster. Each is a process under an actor, which holds its resources."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any

from loguru import logger

from rowmill.backends.configure import configure_execution, find_machine
from rowmill.backends.devices import Machine
from rowmill.backends.model.facts import ModelFacts
from rowmill.backends.model.sources import ModelSources
from rowmill.backends.torch.configure import CORES_PER_REPLICA
from rowmill.backends.torch.verdicts import cuda_verdict
from rowmill.backends.types.execution import ExecutionConfig
from rowmill.runner.execute.base import Executor
from rowmill.runner.execute.local import process_options
from rowmill.runner.execute.messages import Died, Load, Log
from rowmill.runner.execute.pool import Value, loading_key
from rowmill.runner.execute.processes import ChildProcess, Process, Role, Send, send_logs
from rowmill.schemas.errors import JobError, RowmillError, RunError, describe
from rowmill.schemas.job import Dtype, Job

_PLACEMENT_SECONDS = 900
# Ray's names for a node's accelerators. Its cores are "CPU".
RESOURCES = {"cuda": "GPU", "tpu": "TPU"}
Resources = Mapping[str, float]


def room_for(nodes: Sequence[Resources], accelerator: str, devices: int, cores: int) -> int:
    """How many replicas fit on these nodes. Each takes its cores and its devices from one node."""
    needs = {"CPU": cores} | ({RESOURCES[accelerator]: devices} if accelerator in RESOURCES else {})
    return sum(int(min(node.get(name, 0) // count for name, count in needs.items())) for node in nodes)


def cores_each(nodes: Sequence[Resources], accelerator: str, devices: int, replicas: int, max_cores: int) -> int:
    """The most cores that a replica can ask for without crowding another out."""
    wanted = min(replicas, room_for(nodes, accelerator, devices, 1))
    return next(cores for cores in range(max_cores, 0, -1) if room_for(nodes, accelerator, devices, cores) >= wanted)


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


def _nodes_with(accelerator: str, devices: int) -> list[Resources]:
    """The nodes that can hold a replica. All nodes, while an autoscaler has yet to start such a one."""
    nodes = [node["Resources"] for node in _connect().nodes() if node["Alive"]]
    return [node for node in nodes if room_for([node], accelerator, devices, 1)] or nodes


def _or_its_error(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except RowmillError as error:
        return error


def _on_a_node(accelerator: str, devices: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` on a node with such devices, which the parent may lack. An autoscaler starts one for it."""
    ray = _connect()
    task = ray.remote(max_calls=1, **_needs(accelerator, devices, 1))(_or_its_error)
    try:
        outcome = ray.get(task.remote(function, *arguments), timeout=_PLACEMENT_SECONDS)
    except (ray.exceptions.RayError, TimeoutError) as error:
        raise RunError(
            f"Ray ran nothing on a {accelerator} node: {describe(error)}. Check that one is free and has rowmill."
        ) from None
    if isinstance(outcome, RowmillError):
        raise outcome
    return outcome


def _with_its_logs(call: Callable[[], Value]) -> tuple[Value, list[Log]]:
    logs: list[Log] = []
    send_logs(logs.append)
    return call(), logs


class _Actor:
    """Holds a process's resources on a node, and relays its messages."""

    def __init__(self, role: Role, options: dict[str, Any]) -> None:
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # A runtime environment may have added to it.
        self._outbox: SimpleQueue[Any] = SimpleQueue()
        self._process = ChildProcess(role, options)
        self._process.listen(self._outbox.put)

    def put(self, message: Any) -> None:
        self._process.send(message)

    def take(self) -> list[Any]:
        return [self._outbox.get(), *(self._outbox.get() for _ in range(self._outbox.qsize()))]


class _ActorProcess:
    def __init__(self, role: Role, options: dict[str, Any], needs: dict[str, Any], deliver: Send) -> None:
        self._ray = _connect()
        self._actor = self._ray.remote(_Actor).options(max_concurrency=2, **needs).remote(role, options)
        threading.Thread(target=self._read, args=[deliver], daemon=True).start()

    def send(self, message: Any) -> None:
        self._actor.put.remote(message)

    def stop(self) -> None:
        with suppress(self._ray.exceptions.RayError):
            self._ray.kill(self._actor)

    def _read(self, deliver: Send) -> None:
        try:
            while True:
                for message in self._ray.get(self._actor.take.remote()):
                    deliver(message)
        except Exception as error:
            deliver(Died(f"was lost ({type(error).__name__})"))


class RayExecutor(Executor):
    _sized: ExecutionConfig | None = None

    def machine(self, job: Job) -> Machine:
        key = ("cluster", job.hardware.backend, job.hardware.accelerator, job.hardware.tensor_parallel)
        return self.remember(key, partial(self.with_devices_free, self._machine, job))

    def _machine(self, job: Job) -> Machine:
        ray = _connect()
        accelerator: str = job.hardware.accelerator
        if accelerator == "auto":
            accelerator = next((name for name, key in RESOURCES.items() if key in ray.cluster_resources()), "cpu")
        hardware = job.hardware.model_copy(update={"accelerator": accelerator})
        machine = _on_a_node(accelerator, hardware.tensor_parallel, find_machine, hardware)
        largest = max(node.get("CPU", 0) for node in _nodes_with(accelerator, hardware.tensor_parallel))
        return replace(machine, cores=max(1, min(machine.cores, int(largest))))

    def configure(self, job: Job, facts: ModelFacts, dtype: Dtype, machine: Machine, images: bool) -> ExecutionConfig:
        """Configure one replica and repeat it, since each actor sees only its own devices."""
        hardware = job.hardware
        nodes = _nodes_with(machine.accelerator, hardware.tensor_parallel)
        threads = min(machine.cores, CORES_PER_REPLICA) if hardware.threads == "auto" else hardware.threads
        if hardware.data_parallel != "auto":
            replicas = hardware.data_parallel
        else:
            cores = threads if machine.accelerator == "cpu" else 1
            replicas = max(1, room_for(nodes, machine.accelerator, hardware.tensor_parallel, cores))
        alone = hardware.model_copy(update={"data_parallel": 1, "threads": threads})
        execution = configure_execution(
            job.model_copy(update={"hardware": alone}), facts, dtype, machine, images, self.self_test
        )
        # Where the device computes, the host's threads decide no bit.
        if (execution.level == "row" or machine.accelerator != "cpu") and hardware.threads == "auto":
            threads = cores_each(nodes, machine.accelerator, hardware.tensor_parallel, replicas, threads)
        return replace(
            execution,
            devices=execution.devices * replicas,
            limits=execution.limits.model_copy(update={"threads": threads}),
        )

    def test_gpu(self, *arguments: Any) -> Any:
        return _on_a_node("cuda", 1, cuda_verdict, *arguments)

    def near_storage(self, shared: bool, call: Callable[[], Value]) -> Value:
        if shared:
            ray = _connect()
            # It may be that only the driver has the credentials. Any other error comes again below.
            with suppress(ray.exceptions.RayTaskError):
                value, logs = ray.get(ray.remote(num_cpus=0)(_with_its_logs).remote(call))
                for log in logs:
                    logger.log(log.level, "{}", log.text)
                return value
        return call()

    def load(self, sources: ModelSources, execution: ExecutionConfig) -> Load:
        hardware = self.job.hardware.model_copy(update={"accelerator": execution.accelerator})
        return Load(sources, execution, hardware=hardware, key=loading_key(self.job, sources, execution))

    def start(self, role: Role, execution: ExecutionConfig, deliver: Send) -> Process:
        if execution is not self._sized:
            self._sized, self._needs = execution, self._needs_of_each(execution)
        return _ActorProcess(role, process_options(self.job), self._needs, deliver)

    def _needs_of_each(self, execution: ExecutionConfig) -> dict[str, Any]:
        accelerator, devices, replicas = (
            execution.accelerator,
            self.job.hardware.tensor_parallel,
            len(execution.devices),
        )
        nodes = _nodes_with(accelerator, devices)
        cores = cores_each(nodes, accelerator, devices, replicas, execution.limits.threads)
        if (room := room_for(nodes, accelerator, devices, cores)) < replicas:
            logger.warning(
                "The cluster has room for {} of the {} replicas. The others start if it grows.", room, replicas
            )
        return _needs(accelerator, devices, cores)
