"""The flags that `run` and `convert` share. Each sets the config's key of the same name."""

import tomllib
from typing import Any

import click

from gearsweep_workers.contract.declaring import Topic, alternatives
from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.contract.settings import FLAGS


class SweepCommand(click.Command):
    """A command that takes the config's keys as flags, and lists them by topic."""

    def __init__(self, name: str, params: list[click.Parameter], **details: Any) -> None:
        # Only `run` uses a cluster.
        flags = [_flag(key) for key in FLAGS if key != "address" or name == "run"]
        super().__init__(name, params=[*_GENERAL, *params, *flags], **details)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        for topic in (None, *Topic):
            title, example = topic.value if topic else ("Options", None)
            flags = [flag for flag in options if _topic_of(flag) is topic]
            with formatter.section(title):
                formatter.write_dl(list(filter(None, (f.get_help_record(ctx) for f in flags))))
                if example:
                    formatter.write_text(f"Example: {example}")
        formatter.write_paragraph()
        formatter.write_text("A flag may be spelled with underscores too, as for ATC.")


def _topic_of(flag: click.Parameter) -> Topic | None:
    return FLAGS[flag.name].topic if flag.name in FLAGS else None


def _flag(key: str) -> click.Option:
    option, name = FLAGS[key], key.replace("_", "-")
    kinds, details = alternatives(option.kind), option.flag._asdict() if option.flag else {}
    if getattr(ModelOptions, key, None) is True:
        name = f"{name}/--no-{name}"
    elif kinds == [bool]:
        details["is_flag"] = True
    elif kinds in ([int], [float]) and not option.shorthand:
        details["type"] = kinds[0]
    elif all(isinstance(kind, str | int) for kind in kinds):
        details["type"] = click.Choice(kinds)
    return click.Option([f"--{name}"], default=None, **details)


_GENERAL = [
    click.Option(["--out"], required=True, metavar="DIR", help="A folder, or a store's URL."),
    click.Option(["--config"], metavar="FILE", help="Settings in TOML. Flags override its top."),
    click.Option(
        ["--set", "assignments"],
        multiple=True,
        metavar="KEY=VALUE",
        help="Any other key, as in the config: --set 'gears = [{x = [1, 8]}]'.",
    ),
    click.Option(["--force"], is_flag=True, help="Redo models even if nothing has changed."),
]


def as_options(assignments: tuple[str, ...], **flags: Any) -> dict[str, Any]:
    """Return the keyword arguments of `run` or `convert` that the flags stand for."""
    try:
        options = tomllib.loads("\n".join(assignments))
    except tomllib.TOMLDecodeError as error:
        message = f"write it as in the config: {error}"
        raise click.BadParameter(message, param_hint="--set") from None
    for key in FLAGS:
        if isinstance(texts := flags.get(key), tuple):  # It may be repeated.
            flags[key] = ";".join(texts) if texts else None
    return options | {key: value for key, value in flags.items() if value is not None}
