"""What each command does. Each imports what it needs when it runs, so that help and mistakes answer at once."""

import argparse
import json
import sys
from dataclasses import asdict
from functools import reduce
from typing import Any

from rowmill.runner.terminal import hide_secrets, printable, say, write_line


def _load(arguments: argparse.Namespace) -> Any:
    from rowmill.schemas import load_job
    from rowmill.schemas.job import credentials_of, redact
    from rowmill.schemas.loader import jobs_of

    work = load_job(arguments.job, arguments.overrides)
    # Many jobs of a matrix have the same secrets.
    jobs = {repr((job._environment, job.hardware.server, credentials_of(job))): job for job in jobs_of(work)}.values()
    hide_secrets(lambda text: reduce(lambda cleaned, job: redact(job, cleaned), jobs, text))
    return work


def _run_options(arguments: argparse.Namespace, **more: Any) -> Any:
    from rowmill.runner.graph import RunOptions

    return RunOptions(overwrite=arguments.overwrite, overwrite_only=tuple(arguments.overwrite_only), **more)


def _emit(arguments: argparse.Namespace, data: dict[str, Any], text: str) -> None:
    write_line(json.dumps(data) if arguments.json else printable(text), arguments.stdout)


def run_command(arguments: argparse.Namespace) -> int:
    work = _load(arguments)

    from rowmill.runner.cli.summary import describe_result
    from rowmill.runner.graph import run_work
    from rowmill.schemas.loader import jobs_of

    if any(job.hardware.executor == "ray" for job in jobs_of(work)):
        sys.stdout = sys.stderr  # Ray prints notices until the process ends, and stdout holds only the result.
    options = _run_options(arguments, retry_errors=arguments.retry_errors, shard=arguments.shard, wait=arguments.wait)
    result = run_work(work, options)
    _emit(arguments, asdict(result), describe_result(work, result))
    # Where a retry may help one combination, that is what a scheduler should hear.
    return min((failure["exit_status"] for failure in result.failures.values()), default=0 if result.ok else 3)


def plan_command(arguments: argparse.Namespace) -> int:
    work = _load(arguments)
    from rowmill.runner.audit.dry_run import describe_dry_run, dry_run

    report = dry_run(work, _run_options(arguments), arguments.measure)
    _emit(arguments, report, describe_dry_run(report))
    return 0


def try_command(arguments: argparse.Namespace) -> int:
    work = _load(arguments)
    from rowmill.runner.audit.tryout import try_rows
    from rowmill.runner.cli.show import draw
    from rowmill.runner.cli.summary import describe_tryout

    is_ok = True
    for tryout in try_rows(work, arguments.step, arguments.rows):
        draw(tryout.rows)
        say(describe_tryout(tryout))
        is_ok &= tryout.result.ok
    return 0 if is_ok else 3


def status_command(arguments: argparse.Namespace) -> int:
    from rowmill.runner.output.status import describe_status, read_status

    report = read_status(arguments.output)
    _emit(arguments, report, describe_status(report))
    return 0


def show_command(arguments: argparse.Namespace) -> int:
    from rowmill.runner.cli.show import ShowOptions, show

    show(arguments.output, ShowOptions(arguments.rows, arguments.offset, arguments.columns, arguments.only))
    return 0


def verify_command(arguments: argparse.Namespace) -> int:
    from rowmill.runner.audit.verify import describe_verdict, verify

    report = verify(arguments.output, arguments.rows, arguments.seed, arguments.overrides)
    _emit(arguments, report, describe_verdict(report))
    return 0 if report["ok"] else 1


def compare_command(arguments: argparse.Namespace) -> int:
    from rowmill.runner.audit.compare import compare, describe_comparison

    report = compare([arguments.output, *arguments.others])
    _emit(arguments, report, describe_comparison(report))
    return 0


def crosscheck_command(arguments: argparse.Namespace) -> int:
    job = _load(arguments)
    from rowmill.runner.audit.crosscheck import crosscheck, describe_crosscheck

    report = crosscheck(job, arguments.rows)
    _emit(arguments, report, describe_crosscheck(report))
    return 0 if report["ok"] else 1


def export_command(arguments: argparse.Namespace) -> int:
    from rowmill.runner.output.export import ExportOptions, export
    from rowmill.schemas.secrets import hide_uri_secrets

    options = ExportOptions(
        form=arguments.format,
        verbatim=arguments.verbatim,
        columns=arguments.columns,
        where=arguments.where,
        rows=arguments.rows,
    )
    rows = export(arguments.output, arguments.file, options)
    say(f"{rows:,} rows in {hide_uri_secrets(arguments.file)}")
    return 0


def doctor_command(arguments: argparse.Namespace) -> int:
    from rowmill.runner.cli.doctor import describe_examination, examine

    report = examine()
    _emit(arguments, report, describe_examination(report))
    return 0 if report["ok"] else 1


def init_command(arguments: argparse.Namespace) -> int:
    from rowmill.runner.cli.starter import write_starter

    say(write_starter(arguments.directory, arguments.starter))
    return 0


def schema_command(arguments: argparse.Namespace) -> int:
    from rowmill.schemas.loader import job_file_schema

    say(json.dumps(job_file_schema(), indent=2))
    return 0
