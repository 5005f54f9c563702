"""The `generate` task of a job with an `episode` section."""

import json
from dataclasses import replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from rowmill.backends.types.requests import GenerateRequest, Request
from rowmill.runner.inputs.columns import require_column
from rowmill.runner.inputs.identity import Identity
from rowmill.runner.prompts.messages import user_turns
from rowmill.runner.prompts.templates import Template
from rowmill.runner.tasks.base import Cells, ModelView, Outcome, RowWork, Slot, Turns
from rowmill.runner.tasks.episode_loop import EpisodeLoop, EpisodeRequest, Opening
from rowmill.runner.tasks.generate import GenerateTask, RowSampling
from rowmill.runner.tasks.replay import StoredSession
from rowmill.runner.tasks.transcript import EPISODE_FIELDS
from rowmill.runner.tools import Toolbox, Toolset
from rowmill.runner.tools.toolsets import toolset_of
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Job, Prompt
from rowmill.schemas.sampling import CONSTRAINTS
from rowmill.schemas.stored import TOOL_CODE


class EpisodeTask(GenerateTask):
    """Plays `sampling.n` episodes for every row, each as an output row."""

    headline = ("messages", "reward")
    has_turns = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._episode = episode = job.episode
        _check_settings(job)
        self.has_side_effects = episode.has_tools
        self._user_system = episode.user and Template("episode.user.system", episode.user.system, job.params)
        self.templates += [self._user_system] if self._user_system else []
        self._reset_columns: list[str] = []
        fields = {name: kind for name, kind in EPISODE_FIELDS.items() if name not in self.fields.names}
        if episode.has_tools:
            super().expect_tools()
            fields |= {"tool_errors": pa.int32(), "tools": pa.string()}
        fields |= {"reward": pa.float64()} if episode.environment else {}
        self.fields = pa.schema([*self.fields, *fields.items()])

    @cached_property
    def toolset(self) -> Toolset | None:
        """Finding it runs the user's code, which a stored job may not. So the columns do not depend on it."""
        return toolset_of(self.job)

    @cached_property
    def _tools_text(self) -> str:
        return json.dumps(self.toolset and self.toolset.tools, ensure_ascii=False)

    @property
    def prompt(self) -> Prompt:
        """A column of tools beside the chats is not read where the episode brings its own."""
        return self.job.prompt.model_copy(update={"tools_column": False}) if self.toolset else self.job.prompt

    def expect_tools(self) -> None:
        raise JobError(
            "episode: the chats offer tools that nothing would run. Give them in episode.tools, or offer none: "
            "remove prompt.tools, and set prompt.tools_column: false."
        )

    def settings(self) -> dict[str, Any]:
        episode = self._episode
        settings = {
            "episode.max_turns": episode.max_turns,
            "episode.user_turns_column": episode.user_turns_column,
            "episode.user.turns": episode.user and episode.user.turns,
            # The stored columns do not show how near each turn came to it, so no episode holds under another limit.
            "the token limit of a turn": self.job.sampling.max_new_tokens,
            TOOL_CODE: self.toolset and self.toolset.version,
        }
        return super().settings() | {name: value for name, value in settings.items() if value is not None}

    def input_columns(self, schema: pa.Schema) -> set[str]:
        columns = super().input_columns(schema)
        if column := self._episode.user_turns_column:
            require_column("episode.user_turns_column", column, schema)
            columns.add(column)
        if self.toolset:
            for name in self.toolset.required_columns:
                require_column("episode.environment: reset", name, schema)
            self._check_reward(self.toolset)
            taken = self.toolset.reset_columns
            self._reset_columns = [name for name in schema.names if taken is None or name in taken]
        return columns.union(self._reset_columns, self._user_system.columns(schema) if self._user_system else ())

    def _check_reward(self, toolset: Toolset) -> None:
        for index, metric in enumerate(
            self.job.metrics if self._episode.environment and not toolset.has_reward else ()
        ):
            if metric.column == f"{self.job.output.prefix}reward":
                raise JobError(f"metrics.{index}.column: the environment gives no reward. Add the method get_reward.")

    def check(self, model: ModelView) -> None:
        if model.facts.family == "seq2seq" or not model.prompter.chat:
            raise JobError("episode: it needs a decoder with a chat template. Use a chat model.")
        super().check(model)
        self._model = model

    def prepare_with(self, own: RowSampling, values: dict[str, Any], identity: Identity, model: ModelView) -> RowWork:
        work, sampling = super().prepare_with(own, values, identity, model), own.sampling
        first, column = work.request, self._episode.user_turns_column
        assert isinstance(first, GenerateRequest)
        later = user_turns(values[column], column) if column else []
        opening = Opening(
            chat=model.prompter.chat_of(values, offers_tools=sampling.tool_choice != "none"),
            sampling=sampling,
            offer=work.slots[0].detail.offer,
            row={name: values[name] for name in self._reset_columns},
            user_turns=later[1:] if column in model.prompter.source.columns else later,
            user_system=self._user_system.render(values) if self._user_system else None,
        )
        # The whole chat is stored, so it counts even where the prompt was cut or the template left some of it out.
        inputs = digest(opening.chat, opening.row, opening.user_turns, opening.user_system)
        by_key = {sample.key: sample for sample in first.samples}
        slots, samples, seeds = [], {}, {}
        for index, slot in enumerate(work.slots):
            # Tools may draw at random or act on the world, so no two rows or samples share their calls.
            entropy = digest("tools", sampling.seed, identity, index) if self.toolset else "0"
            key = digest(slot.key, inputs, entropy)
            samples[key], seeds[key] = replace(by_key[slot.key], key=key), int(entropy[:16], 16)
            known = {name: value for name, value in slot.cells.items() if name != "prompt_tokens"}
            slots.append(Slot(key, known | ({"tools": self._tools_text} if self.toolset else {})))
        request = EpisodeRequest(
            first.prompt, replace(first.params, has_next_turn=True), tuple(samples.values()), first.conditions,
            first.content, opening=opening, seeds=seeds, max_turns=self._episode.max_turns,
        )  # fmt: skip
        return RowWork(slots, request, work.notes)

    def turns(self, request: Request) -> Turns:
        if not isinstance(request, EpisodeRequest):
            return (yield request)
        (key,) = request.keys
        session: Any = None
        if request.stored:
            session = StoredSession(request.stored[key], request.opening.chat)
        elif self.toolset:
            session = self._toolbox.session(request.seeds[key])
        try:
            return (yield from EpisodeLoop(self, self._model, request, session).play())
        finally:
            if session:
                session.close()

    def with_stored_replies(self, request: Request, stored: dict[str, Cells]) -> Request:
        assert isinstance(request, EpisodeRequest)
        return replace(request, stored=stored)

    def cells(self, result: Outcome, slot: Slot) -> Cells:
        return result.cells

    def close(self) -> None:
        if toolbox := vars(self).pop("_toolbox", None):
            toolbox.close()

    @cached_property
    def _toolbox(self) -> Toolbox:
        assert self.toolset is not None
        return Toolbox(self.job, self.toolset)


def _check_settings(job: Job) -> None:
    episode, sampling = job.episode, job.sampling
    if job.conditioning:
        raise JobError("conditioning: it cannot be used in an episode. Remove it.")
    if episode.user and episode.user.turns >= episode.max_turns:
        raise JobError(
            f"episode.user.turns: the assistant would answer {episode.user.turns + 1} times, and episode.max_turns "
            f"is {episode.max_turns}. Raise that."
        )
    for key in CONSTRAINTS if episode.has_tools else ():
        if getattr(sampling, key) not in (None, ()) or key in sampling.columns:
            raise JobError(
                f"sampling.{key}: under it the model could call no tool. Remove it, and constrain the answer in a "
                "step after the episode."
            )
