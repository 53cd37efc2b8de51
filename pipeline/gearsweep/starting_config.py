"""`init`: a config to start from, which lists each model's open dims."""

from collections.abc import Iterator, Sequence

from gearsweep.display import printable
from gearsweep.inspection import fetched_models
from gearsweep.locations import PathLike
from gearsweep.planning.discovery import discover
from gearsweep.toml_text import toml_value
from gearsweep_workers.dtypes import Type
from gearsweep_workers.errors import ModelError
from gearsweep_workers.formats import open_source
from gearsweep_workers.jobs.job import Member

_HEADING = """\
# A starting config: gearsweep run SOURCE --out DIR --config THIS_FILE
# Each model's open dims are listed above its block. Replace the sizes that stand in for them.
"""
_STAND_IN_BATCH, _STAND_IN_LENGTH, _STAND_IN_SIDE = 1, 64, 224


def starting_config(sources: Sequence[PathLike]) -> Iterator[str]:
    """Yield the text of a config with a block for each model, a piece at a time."""
    files = discover(sources, None)
    yield _HEADING
    for file in files:
        try:
            with fetched_models(file) as members:
                yield from map(_block, members)
        except (ModelError, OSError) as error:
            yield _unreadable(file.name, error)


def _block(member: Member) -> str:
    try:
        model = open_source(member.path, member.side_files()).model
    except (ModelError, OSError) as error:
        return _unreadable(member.name, error)
    inputs = {name: model.type(name) for name in model.graph.inputs}
    lines = [""]
    for name, kind in inputs.items():
        dims = enumerate(kind.shape or ())
        open_dims = [dim or f"axis {axis}" for axis, dim in dims if not isinstance(dim, int)]
        note = f", open: {', '.join(open_dims)}" if open_dims else ""
        lines.append(printable(f"# {name}: {kind}{note}"))
    lines += ["[[models]]", f"match = {toml_value(member.name)}"]
    shapes = _stand_ins(inputs)
    if shapes and all(kind.shape is not None or kind.composite for kind in inputs.values()):
        lines.append(f"gears = {toml_value([shapes])}")
    return "\n".join(lines) + "\n"


def _stand_ins(inputs: dict[str, Type]) -> dict[str, list[int]]:
    """Give each open dim a plausible size, the same one wherever its name recurs."""
    named: dict[str, int] = {}
    shapes = {}
    for name, kind in inputs.items():
        if kind.shape and not kind.is_static:
            is_image = len(kind.shape) == 4 and 3 in (kind.shape[1], kind.shape[3])
            shape = []
            for axis, dim in enumerate(kind.shape):
                size = _STAND_IN_SIDE if is_image else _STAND_IN_LENGTH
                if axis == 0 or "batch" in str(dim).lower():
                    size = _STAND_IN_BATCH
                if isinstance(dim, str):
                    size = named.setdefault(dim, size)
                shape.append(dim if isinstance(dim, int) else size)
            shapes[name] = shape
    return shapes


def _unreadable(name: str, error: Exception) -> str:
    return "\n" + printable(f"# {name} cannot be read: {error}") + "\n"
