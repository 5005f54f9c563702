"""Which layers share a page of the cache."""

from collections.abc import Sequence
from dataclasses import dataclass

from rowmill.backends.model.decoders.shapes import AttentionShape, RecurrentShape

# Each group costs the host a block table in every step.
_MAX_GROUPS = 12


@dataclass(frozen=True)
class CacheLayout:
    # The layers of each group, which have one shape. Those of sliding layers come last.
    groups: tuple[tuple[int, ...], ...]
    # For each attention layer: its group, and its place in that. A layer without keys of its own has its source's.
    places: dict[int, tuple[int, int]]
    # The keys and values that a token has room for in all groups' pages.
    token_values: int
    sliding_groups: int = 0
    window: int | None = None

    @classmethod
    def of(cls, layers: Sequence[AttentionShape | RecurrentShape], slides: bool = False) -> "CacheLayout":
        """Pages have the one size that wastes the least."""
        attentions = {index: shape for index, shape in enumerate(layers) if isinstance(shape, AttentionShape)}
        # By whether they slide, a token's values, and their head size.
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
        own = {layer: (group, at) for group, (_, members) in enumerate(groups) for at, layer in enumerate(members)}
        return cls(
            tuple(members for _, members in groups),
            {index: own[index if shape.source is None else shape.source] for index, shape in attentions.items()},
            len(groups) * page,
            sum(sliding for sliding, _ in groups),
            max((shape.window for shape in attentions.values() if slides and shape.window), default=None),
        )
