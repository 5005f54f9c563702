"""How many replicas fit on a cluster. Each takes its cores and its devices from one node."""

from collections.abc import Mapping, Sequence

# Ray's names for a node's accelerators. Its cores are "CPU".
RESOURCES = {"cuda": "GPU", "tpu": "TPU"}
Resources = Mapping[str, float]


def room_for(nodes: Sequence[Resources], accelerator: str, devices: int, cores: int) -> int:
    needs = {"CPU": cores} | ({RESOURCES[accelerator]: devices} if accelerator in RESOURCES else {})
    return sum(int(min(node.get(name, 0) // count for name, count in needs.items())) for node in nodes)


def cores_each(nodes: Sequence[Resources], accelerator: str, devices: int, replicas: int, most: int) -> int:
    """The most cores that a replica can ask for without crowding another out."""
    wanted = min(replicas, room_for(nodes, accelerator, devices, 1))
    return next(cores for cores in range(most, 0, -1) if room_for(nodes, accelerator, devices, cores) >= wanted)
