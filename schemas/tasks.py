"""The `task` section: what is computed for each row."""

from typing import Literal

from rowmill.schemas.fields import Section


class Generate(Section):
    """Continue each prompt, as `sampling` says."""

    kind: Literal["generate"] = "generate"
    """What to compute for each row."""


TaskSettings = Generate
