"""`gearsweep reduce`."""

from functools import partial
from pathlib import Path

import click

from gearsweep.common.errors import UsageError

_MOST_WORKERS = 4  # Beyond that, more checks at once save little time, and cost many checks.


@click.command("reduce")
@click.argument("source", metavar="MODEL|SWEEP")
@click.option("--out", required=True, type=Path, metavar="DIR", help="For the reduced model.")
@click.option("--check", metavar="COMMAND", help="Fails on {model}, perhaps with {inputs}.")
@click.option("--input-shape", metavar="SHAPES", help="Sizes for its open dims.")
@click.option("--data", metavar="PATH", help="Its inputs, as for `run`. Default: seeded ones.")
@click.option("--model", "name", metavar="NAME", help="Of a sweep: the failed model.")
@click.option("--gear", type=int, help="Of a sweep: the failed gear. Default: the first.")
@click.option("--workers", type=click.IntRange(1), help="Checks at once. Default: up to 4.")
@click.option("--budget", default=1800.0, metavar="SECONDS", help="For the whole. Default: 1800.")
@click.option("--timeout", default=600.0, metavar="SECONDS", help="For a check. Default: 600.")
def reduce_command(
    source: str,
    out: Path,
    check: str | None,
    name: str | None,
    gear: int | None,
    workers: int | None,
    budget: float,
    timeout: float,
    **options: str | None,
) -> None:
    """Shrink a model, or a sweep's failed gear, to a few nodes that fail in the same way."""
    from gearsweep.commands.failed_row import failed_row
    from gearsweep.commands.failing_check import Check, shell_command
    from gearsweep.commands.reduction import Reduction
    from gearsweep_workers.files.scratch import scratch_folder
    from gearsweep_workers.jobs import machine

    if check is None and Path(source).is_file():
        raise UsageError("a model needs --check 'COMMAND {model}', which fails on it")
    if check is not None and "{model}" not in check:
        raise UsageError("--check needs {model}, where each candidate's path goes")
    given, error_kind = {key: value for key, value in options.items() if value}, None
    with scratch_folder() as scratch:
        if check is None:
            source, of_row, command, error_kind = failed_row(source, name, gear, scratch)
            given = of_row | given
        else:
            command = partial(shell_command, check)
        workers = workers or min(machine.cores(), _MOST_WORKERS)
        Reduction(Check(command), out, scratch, workers, budget, timeout).run(
            source, given, error_kind
        )
