"""What a paged scheduler has to deal out, and how the cache's memory is shared between blocks and recurrent states."""

from collections import Counter
from dataclasses import dataclass, replace

from rowmill.backends.engine.blocks import BlockTable
from rowmill.backends.engine.drafts import Speculation
from rowmill.backends.engine.sliding import Sliding, SlidingTable
from rowmill.backends.types.execution import ExecutionConfig
from rowmill.backends.types.window import Window

# By the set of kernels. On CUDA the next step is planned before a draft's fate is known, so a wrong draft costs its row
# a step, and needs a longer match.
_SPECULATION: dict[str | None, Speculation] = {"cpu": Speculation(16, 1), "cuda": Speculation(128, 4)}


@dataclass(frozen=True)
class Paging:
    blocks: int
    block_size: int
    max_rows: int
    max_tokens: int
    prefix_sharing: bool = True
    # False at level `batch`, where only a group and the limits may decide its batches.
    mix_groups: bool = True
    window: Window | None = None
    # Where only the blocks in use take memory, more kept prefixes than these would cost it, and gain little.
    spare_blocks: int | None = 256
    # It takes another group while no more than so many rows wait.
    backlog: int = 0
    # The pages of one block.
    page_groups: int = 1
    sliding: Sliding | None = None
    # The slots for recurrent states, if the model has any.
    states: int = 0
    # A row that grows past this length is computed again, with LongRoPE's other frequencies.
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
    ) -> "Paging":
        limits = execution.limits
        most = limits.max_batch_rows * auto_tokens_per_row if limits.cache_is_ceiling else limits.cache_bytes
        sizes = max(1, most // block_size), block_size, limits.max_batch_rows, limits.max_batch_tokens
        paging = cls(*sizes, bool(limits.prefix_sharing), mix_groups=execution.level == "row", window=execution.window)
        paging = replace(paging, speculation=_SPECULATION.get(execution.kernels) if execution.speculates else None)
        return paging.within(limits.cache_bytes, token_bytes, state_bytes)

    def within(self, memory: int, token_bytes: int, state_bytes: int) -> "Paging":
        """No more blocks than fit. States get up to half of the memory: those of a full batch, and some snapshots."""
        states = state_bytes and max(2, min(self.max_rows + max(8, self.max_rows // 4), memory // 2 // state_bytes))
        blocks = (memory - states * state_bytes) // (token_bytes * self.block_size)
        return replace(self, blocks=max(1, min(self.blocks, blocks)), states=states)

    def open_table(self, counters: Counter[str]) -> BlockTable:
        usual = self.blocks, self.block_size, self.spare_blocks, counters, self.page_groups
        return SlidingTable(*usual, self.sliding, self.max_tokens) if self.sliding else BlockTable(*usual)
