"""The `rowmill` command: its arguments, signals and exit status."""

import argparse
import io
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any, NoReturn

from rowmill.runner.cli import commands
from rowmill.runner.cli.starter import STARTERS
from rowmill.runner.terminal import log_line, printable, start_logging

_SECONDS_TO_END = 9.0
_EXIT_STATUSES = """exit status: 0 done; 1 failed, a retry may help; 2 the job or its input is wrong;
3 all rows written, but too many failed or none could be graded;
4 budget.max_cost is used up; 5 with --no-wait, a provider is at work on a batch;
130 or 143 interrupted, with finished work kept"""


def _interrupt(number: int, _: Any) -> NoReturn:
    if number == signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)  # Some schedulers send it twice, which must not cut the saving short.
    # A library's threads, such as a download's, could keep the process alive for minutes.
    deadline = threading.Timer(_SECONDS_TO_END, os._exit, [128 + number])
    deadline.daemon = True
    deadline.start()
    raise KeyboardInterrupt


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _share(text: str) -> tuple[int, int]:
    index, _, total = text.partition("/")
    if not (index.isdecimal() and total.isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form 0/4")
    return int(index), int(total)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _count_or_all(text: str) -> int:
    return sys.maxsize if text == "all" else 0 if text == "0" else _count(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rowmill",
        description="Offline batch inference: one YAML job in, Parquet out, the same bits every time.",
        epilog=_EXIT_STATUSES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"rowmill {version('rowmill')}")
    parsers = parser.add_subparsers(metavar="COMMAND", required=True)

    def command(action: Callable[[argparse.Namespace], int], summary: str, *shared: str) -> argparse.ArgumentParser:
        name = action.__name__.removesuffix("_command")
        subparser = parsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(action=action)
        if "job" in shared:
            subparser.add_argument("job", metavar="JOB", help="a YAML job file")
            subparser.add_argument(
                "overrides", metavar="key=value", nargs="*", default=[], help="such as sampling.seed=1"
            )
        if "overwrite" in shared:
            subparser.add_argument(
                "--overwrite", action="store_true", help="allow replacing the results of other settings"
            )
            subparser.add_argument(
                "--overwrite-only", type=_names, default=(), metavar="STEP[,STEP]",
                help="as --overwrite, for these steps and those that follow from them",
            )  # fmt: skip
        if "output" in shared:
            subparser.add_argument("output", metavar="OUT", help="a job's output folder")
        if "json" in shared:
            subparser.add_argument("--json", action="store_true", help="print one JSON object")
        subparser.add_argument("--verbose", action="store_true", help="also log tracebacks")
        subparser.add_argument("--log-format", choices=["text", "json"], default="text", help="json: one object a line")
        return subparser

    run = command(commands.run_command, "run a job, or resume it", "job", "overwrite", "json")
    run.add_argument(
        "--retry-errors", action="store_true", help="retry rows that failed by a crash or for lack of memory"
    )
    run.add_argument("--shard", type=_share, metavar="I/N", help="do only shard I of N, counted from 0")
    run.add_argument(
        "--no-wait", dest="wait", action="store_false", help="submit or collect batches; status 5 while any is out"
    )
    plan = command(
        commands.plan_command,
        "check a job, and show sample prompts and totals; writes nothing",
        "job",
        "overwrite",
        "json",
    )
    plan.add_argument("--measure", action="store_true", help="time a sample, to estimate the duration and memory")
    tryout = command(commands.try_command, "run a few rows, and print old beside new results; writes nothing", "job")
    tryout.add_argument("--step", metavar="NAME", help="only this step (default: all that a run would change)")
    tryout.add_argument("--rows", type=_count, default=5, metavar="N", help="how many input rows (default 5)")
    command(commands.status_command, "progress and errors of an output folder", "output", "json")
    show = command(commands.show_command, "some results, as a table", "output")
    show.add_argument("--columns", type=_names, default=(), metavar="A,B", help="only these, in this order")
    show.add_argument("--rows", type=_count, default=10, metavar="N", help="how many (default 10)")
    show.add_argument("--offset", type=_count_or_all, default=0, metavar="N", help="skip so many first")
    only = show.add_mutually_exclusive_group()
    only.add_argument("--errors", dest="only", action="store_const", const="errors", help="only rows that failed")
    only.add_argument("--wrong", dest="only", action="store_const", const="wrong", help="only rows graded as wrong")
    verify = command(
        commands.verify_command,
        "check every part, recompute some rows and compare; status 1 on a mismatch",
        "output",
        "json",
    )
    verify.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="such as model.uri=moved/model")
    verify.add_argument("--rows", type=_count_or_all, default=32, metavar="N", help="how many, or all (default 32)")
    verify.add_argument("--seed", type=int, metavar="S", help="decides which rows (default: a new one each time)")
    compare = command(
        commands.compare_command, "which settings and rows differ, and the metrics, paired", "output", "json"
    )
    compare.add_argument("others", metavar="OUT", nargs="+", help="each is compared with the first")
    crosscheck = command(
        commands.crosscheck_command, "compare a few rows with plain float32 transformers; writes nothing", "job", "json"
    )
    crosscheck.add_argument("--rows", type=_count, default=8, metavar="N", help="how many (default 8)")
    export = command(commands.export_command, "write a finished table as one file", "output")
    export.add_argument("file", metavar="FILE", help="a path or URI")
    export.add_argument(
        "--format", choices=["parquet", "csv", "xlsx", "jsonl", "openai_batch"], help="default: by the extension"
    )
    export.add_argument("--rows", action="store_true", help="of a matrix: every combination's rows, with its keys")
    export.add_argument("--columns", type=_names, default=(), metavar="A,NEW=B", help="only these, in this order")
    export.add_argument("--where", metavar="SQL", help="only rows that meet a DuckDB condition")
    export.add_argument(
        "--verbatim",
        action="store_true",
        help="csv: put no ' before a formula; jsonl: leave a call's arguments as text",
    )
    command(commands.doctor_command, "the devices and versions here, and a test of the CUDA kernels", "json")
    init = command(commands.init_command, "write a starter job.yaml with its data")
    init.add_argument("directory", metavar="DIR", nargs="?", default=".")
    kinds = "; ".join(f"{name}: {starter.summary}" for name, starter in STARTERS.items())
    init.add_argument("--starter", choices=list(STARTERS), default="quickstart", help=kinds)
    command(commands.schema_command, "the JSON Schema of the job file, for editors")
    return parser


def run_command_line(argv: Sequence[str] | None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Under cron the locale may be ASCII.
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    # argparse cannot take up a list of positionals again after a flag.
    if rest and (not hasattr(arguments, "overrides") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {printable(' '.join(rest))}")
    arguments.overrides = [*getattr(arguments, "overrides", []), *rest]
    arguments.stdout = sys.stdout
    previous = {number: signal.signal(number, _interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        start_logging(arguments.verbose, arguments.log_format == "json")
        return arguments.action(arguments)
    except KeyboardInterrupt:
        log_line("WARNING", "Interrupted. Finished work is kept, and the same command resumes.", "")
        # A library may have raised the interruption anew, so the handler's trace tells the signals apart.
        return 143 if signal.getsignal(signal.SIGTERM) == signal.SIG_IGN else 130
    except Exception as error:
        return _report(error, arguments.verbose)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _report(error: Exception, verbose: bool) -> int:
    from rowmill.schemas.errors import PendingError, RowmillError, describe
    from rowmill.schemas.secrets import hide_uri_secrets

    if isinstance(error, PendingError):
        log_line("INFO", str(error), "")
        return error.exit_status
    if isinstance(error, RowmillError):
        message, status = str(error), error.exit_status
    else:
        message, status = f"unexpected {type(error).__name__}: {describe(error)}. --verbose shows where.", 1
    if verbose:
        message = "".join(traceback.format_exception(error))
    log_line("ERROR", hide_uri_secrets(message), "error: ")
    return status
