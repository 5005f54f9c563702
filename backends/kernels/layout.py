"""Which layers share a page of the KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass

from rowmill.backends.model.decoders.shapes import AttentionShape, RecurrentShape

# Each group costs the host a block table in every step.
_MAX_GROUPS = 12


@dataclass(frozen=True)
class CacheLayout:
    """Groups of attention layers with equal shapes. A block of the cache has one page for each group."""

    # The layer indices of each group. Sliding-window groups come last.
    groups: tuple[tuple[int, ...], ...]
    # Attention layer -> (its group, its index in the group). A layer that reuses another's keys has that one's entry.
    locations: dict[int, tuple[int, int]]
    # The number of values that one token takes in all groups' pages.
    token_values: int
    sliding_groups: int = 0
    window: int | None = None

    @classmethod
    def of(cls, layers: Sequence[AttentionShape | RecurrentShape], slides: bool = False) -> "CacheLayout":
        """Group `layers`, choosing the page size that wastes the least memory."""
        attentions = {index: shape for index, shape in enumerate(layers) if isinstance(shape, AttentionShape)}
        # Layers by (sliding or not, values per token, head size).
        kinds: dict[tuple[bool, int, int], list[int]] = {}
        for index, shape in attentions.items():
            if shape.source is None:
                kind = slides and shape.window is not None, 2 * shape.kv_heads * shape.head_size, shape.head_size
                kinds.setdefault(kind, []).append(index)

        def cut(page: int) -> list[tuple[bool, tuple[int, ...]]]:
            return [
                (sliding, tuple(members[start : start + page // values]))
                for (sliding, values, _), members in sorted(kinds.items())
                for start in range(0, len(members), page // values)
            ]

        def cost(page: int) -> tuple[bool, int, int]:
            return (count := len(cut(page))) > _MAX_GROUPS, count * page, count

        sizes = {values * (1 + count) for (_, values, _), members in kinds.items() for count in range(len(members))}
        groups = cut(page := min((size for size in sizes if size >= max(kind[1] for kind in kinds)), key=cost))
        owners = {layer: (group, at) for group, (_, members) in enumerate(groups) for at, layer in enumerate(members)}
        return cls(
            tuple(members for _, members in groups),
            {index: owners[index if shape.source is None else shape.source] for index, shape in attentions.items()},
            len(groups) * page,
            sum(sliding for sliding, _ in groups),
            max((shape.window for shape in attentions.values() if slides and shape.window), default=None),
        )
