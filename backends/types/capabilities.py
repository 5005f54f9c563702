"""What a back end can do. Callers ask this, and never which back end it is."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Capabilities:
    # It reads the model's files, which are pinned. Otherwise it knows the model by a name alone.
    loads_model: bool
    # It takes and gives token ids. Otherwise it takes texts and chats, and reports how many tokens they were.
    takes_tokens: bool
    # It gives the log-probability of each token, whether sampled or given.
    scores_tokens: bool
    # The slow imports that every model needs, which a replica makes while the parent is still planning.
    libraries: tuple[str, ...] = ()
