"""`report.html`: one file that needs no network. Only a matrix's has a script, and reads well without it."""

import json
import posixpath
import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from itertools import pairwise
from typing import Any

import yaml
from jinja2 import Environment, FunctionLoader, StrictUndefined, Template

from rowmill.runner.metrics import figure
from rowmill.runner.output.folder import OutputFolder
from rowmill.runner.output.head import first_rows
from rowmill.runner.output.ledger import money, spending_in
from rowmill.runner.output.parts import length_bucket
from rowmill.runner.terminal import printable
from rowmill.schemas.keys import SCHEMA_KEY, is_literal, leaves, setting_of
from rowmill.schemas.stored import Manifest, PartFooter, Plan

_SAMPLE_ROWS = 10
# Tokens are reported in bursts, so a rate over less of the run than this says nothing.
_SHORTEST_SHARE, _SHORTEST_SECONDS = 1 / 60, 1.0


@dataclass(frozen=True)
class Chart:
    title: str
    # (what the bar stands for, its value, its width)
    bars: list[tuple[str, float, float]]
    unit: str
    left: str
    axis: str
    right: str


def render_report(folder: OutputFolder, plan: Plan, manifest: Manifest, footers: list[PartFooter]) -> str:
    tallies: dict[str, Counter[str]] = {}
    for footer in footers:
        for name, counts in footer.tallies.items():
            tallies.setdefault(name, Counter()).update(counts)
    reasons = tallies.pop("finish reasons", Counter())
    charts = [_histogram(name, counts) for name, counts in tallies.items()]
    paths = LocalPaths(manifest.job)
    model = paths.settings["model"]["uri"]
    return page("report.html").render(
        short=paths.shorten,
        title=f"{manifest.job['task']['kind'].capitalize()} with {model}" if plan.runs_model else f"A step of {model}",
        manifest=manifest,
        spending=spending_in(folder) if "server" in manifest.engines else {},
        charts=charts + _throughput(manifest.run.timeline),
        reasons=reasons.most_common(),
        rows=first_rows(folder, plan, _SAMPLE_ROWS),
        settings=yaml.safe_dump(paths.settings, sort_keys=False, allow_unicode=True),
    )


def page_source(name: str) -> str:
    return files("rowmill.runner.output").joinpath(name).read_text("utf-8")


@cache
def page(name: str) -> Template:
    loader = FunctionLoader(page_source)
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"figure": figure, "count": "{:,.0f}".format, "printable": printable, "money": money}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template(name)


def _histogram(name: str, counts: Counter[str]) -> Chart:
    # With some room on both sides, a narrow distribution looks narrow.
    shortest, longest = length_bucket(min(map(int, counts)) * 2 // 3), max(map(int, counts)) * 4 // 3
    borders = [shortest]
    while borders[-1] <= longest:
        borders.append(length_bucket(borders[-1] + 2 ** max(0, borders[-1].bit_length() - 3)))
    bars = [
        (f"{low:,}" if high == low + 1 else f"{low:,} to {high - 1:,}", float(counts[str(low)]), 1.0)
        for low, high in pairwise(borders)
    ]
    return Chart(name.capitalize(), bars, "rows", f"{shortest:,}", "tokens, log scale", f"{borders[-1] - 1:,}")


def _throughput(timeline: tuple[tuple[float, int], ...]) -> list[Chart]:
    if not timeline:
        return []
    end = timeline[-1][0]
    shortest, points = max(_SHORTEST_SECONDS, _SHORTEST_SHARE * end), [(0.0, 0)]
    for seconds, tokens in timeline:
        if min(seconds - points[-1][0], end - seconds) >= shortest:
            points.append((seconds, tokens))
    bars = [
        (f"{start:.1f} to {stop:.1f} s", (after - before) / (stop - start), stop - start)
        for (start, before), (stop, after) in pairwise([*points, timeline[-1]])
        if stop > start
    ]
    if not bars:
        return []
    return [Chart("Throughput", bars, "tokens/s", "0", "seconds of the last run", f"{timeline[-1][0]:,.1f}")]


_ABSOLUTE = re.compile(r"(?:file://)?(/[^/\s].*)")
_ELIDED = "…/"


class LocalPaths:
    """The local folders that a job's settings name."""

    def __init__(self, settings: dict[str, Any]) -> None:
        # The settings, with each absolute path cut down to its last name.
        self.settings = json.loads(json.dumps(settings))
        folders = set()
        for container, name, key in leaves(self.settings):
            is_text = is_literal(key) and setting_of(key) != SCHEMA_KEY
            if not is_text and (path := _ABSOLUTE.fullmatch(str(container[name]))):
                folder, last = posixpath.split(path[1].rstrip("/"))
                container[name] = _ELIDED + last
                # A pattern's matches begin with its plain part.
                folders.add(re.sub(r"/[^/]*[*?\[].*", "", folder) or folder)
                folders.add(folder)
        known = "|".join(map(re.escape, sorted(folders - {"/"}, key=len, reverse=True))) or "(?!)"
        self._folders = re.compile(rf"(?<![\w.])(?:{known})/")

    def shorten(self, value: Any) -> Any:
        """A text with those folders left out of its paths. Any other value is returned as it is."""
        return self._folders.sub(_ELIDED, value) if type(value) is str else value
