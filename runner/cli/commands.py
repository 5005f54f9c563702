"""What each command does. Each imports what it needs when it runs, so that help and mistakes answer at once."""

import argparse
import json
import sys
from dataclasses import asdict
from typing import Any

from rowmill.runner.terminal import hide_secrets, printable, say, write_line


def _load(arguments: argparse.Namespace) -> Any:
    from rowmill.schemas import load_job
    from rowmill.schemas.job import redact

    job = load_job(arguments.job, arguments.overrides)
    hide_secrets(lambda text: redact(job, text))
    return job


def _emit(arguments: argparse.Namespace, data: dict[str, Any], text: str) -> None:
    write_line(json.dumps(data) if arguments.json else printable(text), arguments.stdout)


def run_command(arguments: argparse.Namespace) -> int:
    job = _load(arguments)

    from rowmill.runner.metrics import metric_lines
    from rowmill.runner.run import run_job

    if job.hardware.executor == "ray":
        sys.stdout = sys.stderr  # Ray prints notices until the process ends, and stdout holds only the result.
    result = run_job(job, overwrite=arguments.overwrite, retry_errors=arguments.retry_errors, shard=arguments.shard)
    summary = (
        f"{result.rows:,} rows in {result.output}: {result.rows_computed:,} computed, {result.rows_reused:,} reused, "
        f"{result.rows_failed:,} failed; {result.inference_seconds:.1f} s of inference; "
        f"reproducibility `{result.reproducibility}`{'' if result.complete else '; other shards are unfinished'}"
    )
    if job.sampling.reasoning:
        unfinished = result.notices.get("unfinished_thought", {}).get("count", 0)
        summary += f"\nthoughts: {result.reasoning_tokens:,} tokens; {unfinished:,} rows never finished thinking"
    counts = ", ".join(f"{found['count']:,} {code.replace('_', ' ')}" for code, found in result.notices.items())
    _emit(
        arguments,
        asdict(result),
        "\n".join([summary, *([f"notices: {counts}"] if counts else []), *metric_lines(result.metrics)]),
    )
    return 0 if result.ok else 3


def plan_command(arguments: argparse.Namespace) -> int:
    job = _load(arguments)
    from rowmill.runner.cli.preview import describe_preview, preview

    found = preview(job, arguments.overwrite, arguments.measure)
    _emit(arguments, found, describe_preview(found))
    return 0


def status_command(arguments: argparse.Namespace) -> int:
    from rowmill.runner.cli.status import describe_status, read_status

    found = read_status(arguments.output)
    _emit(arguments, found, describe_status(found))
    return 0


def show_command(arguments: argparse.Namespace) -> int:
    from rowmill.runner.cli.show import show

    show(arguments.output, arguments.rows)
    return 0


def verify_command(arguments: argparse.Namespace) -> int:
    from rowmill.runner.audit.verify import describe_verdict, verify

    found = verify(arguments.output, arguments.rows, arguments.seed, arguments.overrides)
    _emit(arguments, found, describe_verdict(found))
    return 0 if found["ok"] else 1


def compare_command(arguments: argparse.Namespace) -> int:
    from rowmill.runner.audit.compare import compare, describe_comparison

    found = compare([arguments.output, *arguments.others])
    _emit(arguments, found, describe_comparison(found))
    return 0


def crosscheck_command(arguments: argparse.Namespace) -> int:
    job = _load(arguments)
    from rowmill.runner.audit.crosscheck import crosscheck, describe_crosscheck

    found = crosscheck(job, arguments.rows)
    _emit(arguments, found, describe_crosscheck(found))
    return 0 if found["ok"] else 1


def export_command(arguments: argparse.Namespace) -> int:
    from rowmill.runner.audit.export import export
    from rowmill.schemas.secrets import hide_uri_secrets

    rows = export(arguments.output, arguments.file, arguments.format, arguments.verbatim)
    say(f"{rows:,} rows in {hide_uri_secrets(arguments.file)}")
    return 0


def doctor_command(arguments: argparse.Namespace) -> int:
    from rowmill.runner.cli.doctor import describe_examination, examine

    found = examine()
    _emit(arguments, found, describe_examination(found))
    return 0 if found["ok"] else 1


def init_command(arguments: argparse.Namespace) -> int:
    from rowmill.runner.cli.starter import write_starter

    say(write_starter(arguments.directory))
    return 0


def schema_command(arguments: argparse.Namespace) -> int:
    from rowmill.schemas.loader import job_file_schema

    say(json.dumps(job_file_schema(), indent=2))
    return 0
