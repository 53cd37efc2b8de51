"""`inspect`: a look at one model, wherever it lies, without converting it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gearsweep.errors import UsageError
from gearsweep.locations import PathLike
from gearsweep.planning.discovery import Found, discover
from gearsweep_workers.jobs import steps
from gearsweep_workers.jobs.job import Member
from gearsweep_workers.jobs.scratch import scratch_folder


def inspect(model: PathLike) -> dict[str, Any]:
    """Describe a model: its format, inputs, outputs, gears, operators and layouts."""
    from gearsweep_workers.inspection import inspect_model

    files = discover([model], None)
    if len(files) > 1:
        raise UsageError(f"{model} holds {len(files)} files: name one, such as {files[0].source}")
    try:
        with fetched_models(files[0]) as members:
            if len(members) != 1:
                example = f": name one, such as {members[0].name}" if members else ""
                raise UsageError(f"{model} holds {len(members)} models{example}")
            return inspect_model(members[0].path, members[0].side_files())
    except OSError as error:
        raise UsageError(f"cannot read {model}: {error}") from None


@contextmanager
def fetched_models(file: Found) -> Iterator[list[Member]]:
    with scratch_folder() as scratch:
        members = steps.fetch(file.name, file.source, scratch)
        yield [m for m in members if not file.member or m.name == f"{file.name}/{file.member}"]
