"""The `gearsweep` command. Each subcommand imports what it needs when it runs."""

import gc
import io
import json
import os
import signal
import sys
import warnings
from pathlib import Path
from typing import Any, NoReturn

import click

import gearsweep
from gearsweep.cli.flags import SweepCommand, as_options
from gearsweep.cli.regression_commands import diff_command, report_command
from gearsweep.common.display import printable
from gearsweep.common.errors import UsageError
from gearsweep_workers.contract.errors import ModelError

_FAILED, _BAD_USAGE, _INTERRUPTED = 1, 2, 130
_LIBRARY_SETTINGS = {
    "OPENBLAS_NUM_THREADS": "1",  # Its idle threads spin as NumPy loads.
    "ARROW_DEFAULT_MEMORY_POOL": "system",  # Arrow's own keeps some 80 MB that it has freed.
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # As they are defined, not sorted.

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # Click ends quietly.
        except (UsageError, ModelError, OSError) as error:
            click.echo(f"Error: {printable(str(error))}", err=True)
            ctx.exit(_BAD_USAGE if isinstance(error, UsageError) else _FAILED)
        except KeyboardInterrupt:
            ctx.exit(_INTERRUPTED)


@click.group(
    cls=_Commands,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda word: word.replace("_", "-"),  # As ATC spells its flags.
        "max_content_width": 100,
    },
)
@click.version_option(gearsweep.__version__, prog_name="gearsweep")
def commands() -> None:
    """Turn a zoo of ONNX and Ascend GE models into verified static-shape variants ("gears")."""


@commands.command(cls=SweepCommand)
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option(
    "--only", multiple=True, metavar="GLOB", help="Convert only these, and keep the others' rows."
)
@click.option("--prune", is_flag=True, help="Remove the outputs of models whose source has gone.")
def run(sources: tuple[str, ...], **flags: Any) -> None:
    """Sweep many models, on this machine's cores or on a Ray cluster.

    A SOURCE is a folder, file, glob, archive, URL, or a CSV or Parquet manifest. Run the same
    command again to do only what is missing or has changed.

    Ray is used with --address, with `resources` in [compile], and for a sweep of over about
    50 s a core. A shorter one would spend much of its time on starting Ray.

    Example: gearsweep run zoo --out gears --dynamic-batch-size 1,4,8
    """
    _exit_by(gearsweep.run(*sources, progress=True, **as_options(**flags)))


@commands.command(cls=SweepCommand)
@click.argument("model")
def convert(model: str, **flags: Any) -> None:
    """Make the gears of one model, on this machine's cores and without Ray.

    Example: gearsweep convert bert.onnx --out gears --dim batch=1,4 --dim sequence=64,128
    """
    _exit_by(gearsweep.convert(model, progress=True, **as_options(**flags)))


@commands.command()
@click.argument("model")
@click.option("--json", "as_json", is_flag=True, help="Print everything, as a JSON object.")
def inspect(model: str, as_json: bool) -> None:
    """Show a model's format, inputs, outputs, gears and operators."""
    from gearsweep.cli.description import describe

    facts = gearsweep.inspect(model)
    click.echo(json.dumps(facts, indent=2) if as_json else describe(facts))


@commands.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
def init(sources: tuple[str, ...]) -> None:
    """Print a starting config that lists each model's open dims."""
    from gearsweep.commands.starting_config import starting_config

    for text in starting_config(sources):
        click.echo(text.encode(), nl=False)  # TOML is UTF-8 in any locale.


@commands.command()
@click.option("--out", type=Path, default="gearsweep-demo", show_default=True, metavar="DIR")
def demo(out: Path) -> None:
    """Build a few networks and sweep them on Ray, with no download."""
    from gearsweep.commands.demo import build_zoo

    zoo = out / "zoo"
    config = build_zoo(zoo)
    click.echo(f"Sweeping {zoo} with {config}")
    sweep = gearsweep.run(zoo, out=out / "sweep", config=config, address="local", progress=True)
    click.echo(f"Open {sweep.location}/report.html")
    _exit_by(sweep)


commands.add_command(diff_command)
commands.add_command(report_command)


@commands.command()
@click.argument("source", metavar="MODEL|SWEEP")
@click.option("--out", required=True, type=Path, metavar="DIR", help="For the reduced model.")
@click.option("--check", metavar="COMMAND", help="Fails on {model}, perhaps with {inputs}.")
@click.option("--input-shape", metavar="SHAPES", help="Sizes for its open dims.")
@click.option("--data", metavar="PATH", help="Its inputs, as for `run`. Default: seeded ones.")
@click.option("--model", metavar="NAME", help="Of a sweep: the failed model.")
@click.option("--gear", type=int, help="Of a sweep: the failed gear. Default: the first.")
@click.option("--workers", type=click.IntRange(1), help="Checks at once. Default: up to 4.")
@click.option("--budget", type=float, metavar="SECONDS", help="For the whole. Default: 1800.")
@click.option("--timeout", type=float, metavar="SECONDS", help="For a check. Default: 600.")
def reduce(**flags: Any) -> None:
    """Shrink a model, or a sweep's failed gear, to a few nodes that fail in the same way.

    Example: gearsweep reduce model.onnx --check 'atc --model={model} ...' --out repro
    """
    gearsweep.reduce(progress=True, **as_options((), **flags))


def _exit_by(sweep: "gearsweep.Sweep") -> NoReturn:
    sys.exit(0 if sweep.ok else _FAILED)


def main() -> None:
    # Schedulers stop a job with SIGTERM, which should keep the finished rows as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # A closed terminal, bar under `nohup`.
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    for name, value in _LIBRARY_SETTINGS.items():  # Not in `os.environ`, which compilers inherit.
        os.putenv(name, os.environ.get(name, value))
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {printable(str(message))}\n"
    gc.set_threshold(100_000)  # Imports and graphs are many small objects with few cycles.
    try:
        commands()
    finally:
        gc.freeze()  # Spares the interpreter a last walk over all of them.
