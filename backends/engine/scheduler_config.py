"""The settings of the paged scheduler, and how cache memory is divided between blocks and recurrent states."""

from collections import Counter
from dataclasses import dataclass, replace

from rowmill.backends.engine.blocks import BlockManager, SlidingBlockManager, SlidingWindow
from rowmill.backends.engine.drafts import Speculation
from rowmill.backends.types.execution import ExecutionConfig
from rowmill.backends.types.sequence import Window

# By kernel set. CUDA plans the next step before a draft is checked, so a wrong draft wastes a step for its row, and
# drafts need a longer match.
_SPECULATION: dict[str | None, Speculation] = {"cpu": Speculation(16, 1), "cuda": Speculation(128, 4)}


@dataclass(frozen=True)
class SchedulerConfig:
    """The limits and the cache geometry of a `PagedScheduler`."""

    num_blocks: int
    block_size: int
    max_rows: int
    max_tokens: int
    prefix_sharing: bool = True
    # False at level `batch`, where only a group and the limits may decide its batches.
    mix_groups: bool = True
    window: Window | None = None
    # Limits cached prefixes where memory is committed on first use: more would cost memory and gain little.
    spare_blocks: int | None = 256
    # Another request group is added while at most this many rows wait.
    backlog: int = 0
    # Pages per block: one for each layer group.
    page_groups: int = 1
    sliding: SlidingWindow | None = None
    # Slots for recurrent states, if the model has any.
    num_states: int = 0
    # A row that grows past this length is recomputed with LongRoPE's long-context frequencies.
    long_above: int | None = None
    speculation: Speculation | None = None

    @classmethod
    def of(
        cls,
        execution: ExecutionConfig,
        block_size: int,
        token_bytes: int,
        auto_tokens_per_row: int,
        state_bytes: int = 0,
    ) -> "SchedulerConfig":
        limits = execution.limits
        max_cache_tokens = (
            limits.max_batch_rows * auto_tokens_per_row if limits.cache_is_ceiling else limits.cache_bytes
        )
        sizes = max(1, max_cache_tokens // block_size), block_size, limits.max_batch_rows, limits.max_batch_tokens
        config = cls(*sizes, bool(limits.prefix_sharing), mix_groups=execution.level == "row", window=execution.window)
        config = replace(config, speculation=_SPECULATION.get(execution.kernels) if execution.speculates else None)
        return config.within(limits.cache_bytes, token_bytes, state_bytes)

    def within(self, memory: int, token_bytes: int, state_bytes: int) -> "SchedulerConfig":
        """Shrink the cache to `memory` bytes. Recurrent states get up to half: a full batch, plus some snapshots."""
        states = state_bytes and max(2, min(self.max_rows + max(8, self.max_rows // 4), memory // 2 // state_bytes))
        blocks = (memory - states * state_bytes) // (token_bytes * self.block_size)
        return replace(self, num_blocks=max(1, min(self.num_blocks, blocks)), num_states=states)

    def make_block_manager(self, counters: Counter[str]) -> BlockManager:
        arguments = self.num_blocks, self.block_size, self.spare_blocks, counters, self.page_groups
        return (
            SlidingBlockManager(*arguments, self.sliding, self.max_tokens) if self.sliding else BlockManager(*arguments)
        )
