"""Keeps the paid replies of episodes that a budget or a signal has cut off, so that the next run need not buy them."""

import json
import uuid
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial
from typing import Any

from pydantic import ConfigDict, TypeAdapter

from rowmill.backends.types.prompts import options_of
from rowmill.backends.types.results import Generation
from rowmill.runner.output.folder import TURNS, OutputFolder
from rowmill.runner.tasks.base import Turns
from rowmill.schemas.digests import digest


class PaidTurns:
    """The replies of unfinished episodes, by their requests. One is used again only for the very same request."""

    def __init__(self, folder: OutputFolder) -> None:
        config = ConfigDict(arbitrary_types_allowed=True, ser_json_inf_nan="constants")
        self._adapter = TypeAdapter(dict[str, Generation], config=config)
        self._stored: dict[str, Generation] = {}
        self._unsaved: dict[str, Generation] = {}
        for data in folder.for_each(folder.read, [stamp.path for stamp in folder.listing(TURNS)]):
            with suppress(ValueError):  # A damaged file's turns are bought again.
                self._stored |= self._adapter.validate_json(data or b"")

    def replaying(self, turns: Turns, part: int | None) -> Turns:
        """The same episode, which asks the model only for the replies that are not stored.

        With a `part`, it takes only those that were bought for that part.
        """
        resume: Any = turns.__next__
        bought: list[str] = []
        with closing(turns):
            while True:
                try:
                    wanted = resume()
                except StopIteration as end:
                    for name in bought:
                        self._unsaved.pop(name, None)
                    return end.value
                if isinstance(wanted, Future):
                    try:
                        resume = partial(turns.send, (yield wanted))
                    except Exception as error:
                        resume = partial(turns.throw, error)
                    continue
                if (result := self._stored.get(name := _name_of(wanted, part))) is None:
                    result = yield wanted
                    if isinstance(result, Generation) and result.top is None:
                        self._unsaved[name] = result
                        bought.append(name)
                resume = partial(turns.send, result)

    def take_unsaved(self) -> tuple[str, bytes] | None:
        """A file of the replies that this run has bought for episodes without an end, and its name."""
        unsaved, self._unsaved = self._unsaved, {}
        return (f"{TURNS}/{uuid.uuid4().hex}.json", self._adapter.dump_json(unsaved)) if unsaved else None


def _name_of(request: Any, part: int | None) -> str:
    """The sample's key stands for the row and the job's settings."""
    chat = json.dumps([request.content, options_of(request.content)], default=str)
    name = digest(request.keys, request.samples[0].seed, request.params.max_new_tokens, chat)
    return name if part is None else f"{name}-{part}"
