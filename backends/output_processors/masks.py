"""The masks of a step's draws: the tokens that a constraint allows, or the one that is forced."""

from copy import copy

import numpy as np

from rowmill.backends.output_processors.completion import Completion
from rowmill.backends.output_processors.constraints import Guides


def masks_of(
    masked: list[tuple[int, Completion, list[int]]], draws: int, vocabulary: int, guides: Guides
) -> np.ndarray:
    """[draws, words], as `SamplingBatch.masks`. `masked` has each masked sample's first draw, completion and draft.

    The draws after the first follow the draft. A copy of the completion is taken through that, a token at a time, so
    the completion itself never has to go back. Where the draft ends the copy, the later draws are not used.
    """
    if any(completion.decoding.constraint for _, completion, _ in masked):
        vocabulary = guides.vocabulary
    masks = np.full((draws, -(-vocabulary // 32)), -1, np.int32)
    current, depth = [(draw, copy(each) if draft else each, draft) for draw, each, draft in masked], 0
    while current:
        guides.fill(masks, [(matcher, draw + depth) for draw, each, _ in current if (matcher := each.matcher)])
        for draw, completion, _ in current:
            completion.amend_mask(masks[draw + depth])
        current = [
            (draw, completion, draft)
            for draw, completion, draft in current
            if depth < len(draft) and completion.push(draft[depth], 0.0) is None
        ]
        depth += 1
    return masks
