"""What a vision-language model's config says of its images."""

from dataclasses import dataclass
from typing import Any

from rowmill.backends.model.decoders.table import WRAPPERS
from rowmill.backends.model.families import sees_images


@dataclass(frozen=True)
class VisionFacts:
    # The token in whose places the vision tower's embeddings go.
    token: int
    # Whether the tower feeds the packed decoder.
    packed: bool
    # The tokens of an image that see one another both ways, and so must be in one step. 0: none do.
    two_way_tokens: int = 0
    # After so many of the decoder's first layers, the tower adds further embeddings.
    deep_layers: int = 0


def read_vision_facts(config: Any) -> VisionFacts | None:
    if not sees_images(config):
        return None
    if not ((wrapper := WRAPPERS.get(config.model_type)) and wrapper.images):
        return VisionFacts(config.image_token_id, packed=False)
    deep = len(config.vision_config.deepstack_visual_indexes) if wrapper.deep_images else 0
    return VisionFacts(config.image_token_id, True, config.mm_tokens_per_image if wrapper.two_way_images else 0, deep)
