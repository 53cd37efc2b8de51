"""`gearsweep diff` and `gearsweep report`."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

import click

from gearsweep.changes.kinds import DEFAULT_THRESHOLDS, Thresholds, with_defaults
from gearsweep.common.batches import batched
from gearsweep.common.errors import UsageError

_STDOUT = Path("-")


def _parse_thresholds(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> Thresholds:
    thresholds = {}
    for text in texts:
        name, _equals, percent = (part.strip() for part in text.partition("="))
        try:
            thresholds[name] = None if percent == "off" else float(percent.removesuffix("%"))
        except ValueError:
            raise click.BadParameter(f"{text!r}: write it like nodes=10 or nodes=off") from None
    return with_defaults(thresholds)


_threshold_option = click.option(
    "--threshold",
    "thresholds",
    metavar="NAME=PERCENT",
    multiple=True,
    callback=_parse_thresholds,
    help="The growth allowed, or 'off'; may be repeated. Defaults: "
    + ", ".join(f"{name}={'off' if n is None else n}" for name, n in DEFAULT_THRESHOLDS.items())
    + ".",
)
_file_option = partial(
    click.option,
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    is_flag=False,
    flag_value="-",
    metavar="[FILE]",
)


@click.command("diff")
@click.argument("old")
@click.argument("new")
@click.option("--json", "json_", is_flag=True, help="Print JSON in place of the table.")
@_file_option("--markdown", help="Write Markdown for a pull request, or print it.")
@_file_option("--junit", help="Write JUnit XML, or print it.")
@_threshold_option
def diff_command(
    old: str,
    new: str,
    json_: bool,
    markdown: Path | None,
    junit: Path | None,
    thresholds: Thresholds,
) -> None:
    """Say what changed between two sweeps. Exits 1 on a regression or an incomplete sweep."""
    from gearsweep.changes import render
    from gearsweep.changes.compare import compare
    from gearsweep.results.tables import load

    targets = {render.as_json: _STDOUT if json_ else None}
    targets |= {render.as_markdown: markdown, render.as_junit: junit}
    printed = [form for form, target in targets.items() if target == _STDOUT]
    if len(printed) > 1:
        raise UsageError("only one form can be printed: give --markdown and --junit a file")
    before, after = load(old), load(new)
    comparison = render.Comparison(before, after, compare(before, after, thresholds))
    for form, target in targets.items():
        if target and target != _STDOUT:
            _write(target, form(comparison))
    for pieces in batched((printed[0] if printed else render.as_table)(comparison), 1000):
        click.echo("".join(pieces), nl=False)
    raise SystemExit(1 if comparison.regressions or comparison.warnings else 0)


@click.command("report")
@click.argument("folder", metavar="DIR")
@click.option("--baseline", metavar="OLD", help="An earlier sweep; what changed since comes first.")
@_threshold_option
def report_command(folder: str, baseline: str | None, thresholds: Thresholds) -> None:
    """Write DIR/report.html, a page that needs no network."""
    from gearsweep.changes.incomplete import incomplete
    from gearsweep.report import write_report
    from gearsweep.results.tables import load

    sweep, old = load(folder), None if baseline is None else load(baseline)
    for text in incomplete(sweep=sweep, baseline=old):
        click.secho(f"Warning: {text}", fg="red", bold=True, err=True)
    try:
        click.echo(write_report(sweep, old, thresholds))
    except OSError as error:
        raise UsageError(f"cannot write the report in {folder}: {error}") from None


def _write(target: Path, pieces: Iterable[str]) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("w", encoding="utf-8") as file:
            file.writelines(pieces)
    except OSError as error:
        raise UsageError(f"cannot write {target}: {error.strerror}") from None
