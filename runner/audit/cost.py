"""The range of what a run would pay, for `rowmill plan`."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

from rowmill.backends.model.sources import served_name
from rowmill.backends.server.apis import api_of
from rowmill.backends.types.execution import ExecutionConfig
from rowmill.backends.types.prompts import text_of
from rowmill.backends.types.requests import EncodeRequest, GenerateRequest, Request
from rowmill.backends.types.results import Usage
from rowmill.backends.wrappers.bundles import unbundle
from rowmill.runner.graph.graph import JobGraph, folder_of
from rowmill.runner.prompts.messages import job_tools
from rowmill.runner.prompts.named_columns import open_inputs
from rowmill.runner.prompts.templates import load_template
from rowmill.runner.tasks.costs import price_of
from rowmill.runner.tasks.defaults import has_auto_limit, served_limit
from rowmill.runner.tools.toolsets import toolset_of
from rowmill.schemas.attempts import attempt_jobs
from rowmill.schemas.errors import RowError
from rowmill.schemas.job import Job
from rowmill.schemas.sampling import CHAT_TOKENS, THINKING_TOKENS
from rowmill.schemas.steps import INPUT, Step, TableJob, nearest_of

NO_COST: dict[str, Any] = {"low": 0.0, "high": 0.0, "assumptions": ()}
# Prose has about four bytes for each token, and few texts have more than this.
_MAX_BYTES_PER_TOKEN = 6
_LONGER_LIMIT = (
    f"a reply takes at most {CHAT_TOKENS:,} tokens, but a server that lists a longer context gets up to "
    f"{THINKING_TOKENS:,}; sampling.max_new_tokens narrows the range"
)
_TOOL_REPLIES = "what tools reply is not known, and is left out of the later turns' prompts"


@dataclass
class CostRange:
    """Adds up the least and the most that a priced job's requests cost."""

    job: Job
    low: float = 0.0
    high: float = 0.0
    assumptions: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        server = self.job.hardware.server
        assert server is not None and server.price is not None
        self._server, self._price, self._api = server, server.price, api_of(server)

    def add_requests(self, requests: Iterable[Request], execution: ExecutionConfig) -> None:
        """Count the requests of prepared rows. The high figure is what a budget reserves for them."""
        for request in chain.from_iterable(map(unbundle, requests)):
            assert isinstance(request, GenerateRequest | EncodeRequest)
            samples, later_bytes = len(request.keys), 0
            if opening := getattr(request, "opening", None):
                later_bytes = _size([*opening.user_turns, opening.user_system])
            if isinstance(request, GenerateRequest):
                self._note_limit(request.params.has_auto_limit)
                request = replace(request, samples=request.samples[:1])
            try:
                bound = self._api.max_usage(self._api.body(request, served_name(self.job), execution))
            except RowError:  # OpenAI would refuse it, and another kind of server may not.
                bound = self._bound(_size(request.content), request.max_generated_tokens)
            self._add(_fewest_tokens(request.content), samples, bound, samples, later_bytes)

    def add_unknown_rows(self, flow: "Flow", stored_rows: int) -> None:
        """Count rows that do not exist yet. `stored_rows` of them may have their results already."""
        job, toolset = self.job, toolset_of(self.job)
        template = load_template(job)
        fixed: list[Any] = [template and template.source, job.prompt.system, job.task.choices, job.sampling.json_schema]
        fixed += [job_tools(job), toolset and toolset.tools, job.episode.user and job.episode.user.system]
        # Few-shot examples are taken to be like the rows.
        rows_shown = 1 + (job.prompt.examples.count if job.prompt.examples else 0)
        bound = self._bound(_size(fixed) + rows_shown * flow.row_tokens, _new_tokens(job))
        fewest, samples = len((job.prompt.system or "").encode()) // _MAX_BYTES_PER_TOKEN + 1, job.sampling.n
        self._note_limit(job.task.kind != "embed" and has_auto_limit(job, job.sampling))
        self._add(fewest, max(0, flow.rows - stored_rows) * flow.is_exact, bound, flow.rows * samples, 0)
        self.assumptions.append(
            f"its input does not exist yet, and is taken as {flow.rows:,} rows of up to {flow.row_tokens:,} tokens, "
            "from the earlier steps' input and limits"
        )
        self.assumptions += ["SQL, Python, `where` or `chunk` may give fewer rows, or more"] * (not flow.is_exact)
        self.assumptions += [f"up to {stored_rows:,} stored rows may be reused"] * bool(stored_rows)

    def as_data(self) -> dict[str, Any]:
        assumptions = self.assumptions + [_TOOL_REPLIES] * bool(self.high and self.job.episode.has_tools)
        return {"low": self.low, "high": self.high, "assumptions": assumptions}

    def _bound(self, prompt_tokens: int, new_tokens: int) -> Usage:
        """The bound for a request of this job whose body is not known."""
        frame: dict[str, Any] = {"max_tokens": new_tokens} if new_tokens else {"input": ""}
        is_instructed = self.job.task.kind == "choose" or self.job.sampling.json_schema or self.job.episode.has_tools
        frame |= {"tools": []} if is_instructed or self.job.prompt.tools else {}
        return _longer(self._api.max_usage(self._api.with_extra(frame)), prompt_tokens)

    def _add(self, fewest_tokens: int, fewest_samples: int, bound: Usage, samples: int, later_bytes: int) -> None:
        is_batch, episode, new = self._server.batch, self.job.episode, bound.new_tokens or 0
        cached = fewest_tokens if bound.cache_write_tokens else 0
        self.low += fewest_samples * self._price.cost(Usage(fewest_tokens, min(1, new), cached, is_batch=is_batch))
        # Each turn's prompt has all the replies before it. The model may play the user before each of its own turns.
        turns = episode.max_turns + (episode.user.turns + 1 if episode.user else 0) if episode.is_set else 1
        usages = (replace(_longer(bound, turn * new + later_bytes), is_batch=is_batch) for turn in range(turns))
        self.high += samples * sum(map(self._price.cost, usages))

    def _note_limit(self, is_automatic: bool) -> None:
        may_rise = is_automatic and self._server.api == "openai" and not self._server.batch
        if may_rise and _LONGER_LIMIT not in self.assumptions:
            self.assumptions.append(_LONGER_LIMIT)


class Flow(NamedTuple):
    """What can be told of a table before it exists."""

    rows: int
    # The most tokens in a row of average size, over all its columns.
    row_tokens: int
    # False if a query, a function, a filter or chunks will decide the number of rows.
    is_exact: bool


def waiting_step_cost(graph: JobGraph, step: Step, finished: set[str]) -> dict[str, Any]:
    """The range for a priced step whose input a run has yet to write. `finished` are the steps that it leaves alone."""
    costs, plan = CostRange(step.job), folder_of(step).plan()
    costs.add_unknown_rows(_input_of(graph, step, finished), plan.input_rows if plan else 0)
    return costs.as_data()


def with_fallback_cost(graph: JobGraph, step: Step, finished: set[str], plan: dict[str, Any]) -> dict[str, Any]:
    """A step's `plan`, with a high figure that allows for each row going on to every priced entry of its fallback."""
    entries = [(at, job) for at, job in enumerate(attempt_jobs(step.job)[1:]) if price_of(job)]
    cost = plan.get("cost", NO_COST)
    if not entries or step.name in finished:
        return plan | {"cost": cost} if entries else plan
    flow = _input_of(graph, step, finished)
    if "rows_reused" in plan and (manifest := folder_of(step).last_manifest()):
        failed = max([manifest.rows_failed, *(attempt.rows_tried for attempt in manifest.attempts[1:])])
        flow = flow._replace(rows=min(flow.rows, plan["rows"] - plan["rows_reused"] + failed))
    for at, job in entries:
        known = plan["fallback"][at] if "fallback" in plan else {}
        cost = cost | {end: cost[end] + known.get("cost", NO_COST)[end] for end in ("low", "high")}
        if rows := min(flow.rows, known.get("rows_undecided", flow.rows)):
            (entry := CostRange(job)).add_unknown_rows(flow._replace(rows=rows), 0)
            assumed = f"none or all of {rows:,} rows go on to errors.fallback.{at}, for up to {_amount(entry.high)}"
            cost = cost | {"high": cost["high"] + entry.high, "assumptions": [*cost["assumptions"], assumed]}
    return plan | {"cost": cost}


def _input_of(graph: JobGraph, step: Step, finished: set[str]) -> Flow:
    """A step's input. A query gets the rows of its largest table, with the columns of all."""
    settings, sources = step.job.input, [graph.steps[name] for name in graph.reads(step)]
    if not sources or (step.source in finished):
        return _scanned(step)
    flows = [_output_of(graph, source, finished) for source in sources]
    if (nearest := nearest_of(step.job)) and INPUT in (nearest.queries, nearest.corpus):
        flows.append(_scanned(step))
    rows = max(flow.rows for flow in flows)
    is_exact = all(flow.is_exact for flow in flows) and not (settings.where or settings.chunk)
    return Flow(min(rows, settings.limit or rows), sum(flow.row_tokens for flow in flows), is_exact)


def _scanned(step: Step) -> Flow:
    scan = open_inputs(step.job, step.job.output.uri).scan()
    return Flow(scan.rows, -(-scan.size // max(1, scan.rows)), True)


def _output_of(graph: JobGraph, step: Step, finished: set[str]) -> Flow:
    flow, job = _input_of(graph, step, finished), step.job
    if isinstance(job, TableJob):
        plan = folder_of(step).plan() if step.name in finished else None
        if job.nearest and not plan:
            queries = graph.steps.get(job.nearest.queries)
            count = _output_of(graph, queries, finished).rows if queries else _scanned(step).rows
            flow = flow._replace(rows=count * job.nearest.k)
        return flow._replace(rows=plan.rows if plan else flow.rows, is_exact=bool(plan))
    written = _new_tokens(job) * (job.episode.max_turns if job.episode.is_set else 1) * (job.task.kind == "generate")
    return Flow(flow.rows * job.sampling.n, flow.row_tokens + written, flow.is_exact)


def _new_tokens(job: Job) -> int:
    if job.task.kind == "embed":
        return 0
    is_automatic = job.prompt.chat is not False and has_auto_limit(job, job.sampling)
    return served_limit(job, job.sampling) if is_automatic else job.sampling.value_of("max_new_tokens")


def _longer(bound: Usage, tokens: int) -> Usage:
    prompt = (bound.prompt_tokens or 0) + tokens
    return replace(bound, prompt_tokens=prompt, cache_write_tokens=prompt if bound.cache_write_tokens else 0)


def _size(value: Any) -> int:
    return len(json.dumps(value, ensure_ascii=False, default=str).encode(errors="replace"))


def _fewest_tokens(content: Any) -> int:
    if not isinstance(content, str) and isinstance(content[0], int):
        return len(content)
    text = content if isinstance(content, str) else "".join(text_of(message["content"]) for message in content)
    return max(1, len(text.encode(errors="replace")) // _MAX_BYTES_PER_TOKEN)


def total_cost(members: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The key `cost` for steps or combinations together, if any of them has a price."""
    costs = [member["cost"] for member in members.values() if "cost" in member]
    summed = {end: sum(cost[end] for cost in costs) for end in ("low", "high")}
    has_assumptions = any(cost["assumptions"] for cost in costs)
    return {"cost": summed | {"assumptions": ["see each step or combination"] * has_assumptions}} if costs else {}


def describe_cost(cost: dict[str, Any] | None) -> list[str]:
    if not cost:
        return []
    low, high = _amount(cost["low"]), _amount(cost["high"])
    assumed = [f"assumed   {assumption}" for assumption in cost["assumptions"]]
    return [f"price     from {low} to {high}, for the rows that are left", *assumed]


def _amount(value: float) -> str:
    """A sum of money, with two decimals or two significant digits."""
    return f"{value:,.{max(2, 1 - math.floor(math.log10(value or 1)))}f}"
