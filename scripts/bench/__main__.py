"""gearsweep's benchmark. Run it as `python scripts/bench`, with gearsweep installed."""

from pathlib import Path
from tempfile import TemporaryDirectory

import click

scratch_option = click.option(
    "--scratch",
    type=click.Path(file_okay=False),
    help="Where to write. Default: a temporary folder.",
)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command(context_settings={"ignore_unknown_options": True})
@click.argument("zoo", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
@scratch_option
def peers(zoo: Path, flags: tuple[str, ...], scratch: str | None) -> None:
    """Time a folder of ONNX models beside the peers that are installed.

    FLAGS are those of `gearsweep run`, and say which gears to make.
    """
    from peers import compare

    with TemporaryDirectory(dir=scratch) as folder:
        compare(zoo, flags, Path(folder))


@main.command()
@click.argument("groups", nargs=-1)
@scratch_option
def features(groups: tuple[str, ...], scratch: str | None) -> None:
    """Time each feature on generated inputs, and on inputs ten times as large.

    GROUPS are some of: nodes, gears, models, stores, weights, om, dumps. All need 13 GB of disk.
    """
    from features import GROUPS, compare_sizes

    for name in set(groups) - set(GROUPS):
        raise click.BadParameter(f"{name!r} is not one of {', '.join(GROUPS)}")
    compare_sizes(groups or tuple(GROUPS), scratch)


if __name__ == "__main__":
    main()
