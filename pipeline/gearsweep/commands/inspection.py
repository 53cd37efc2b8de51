"""`inspect`: a look at one model, wherever it lies, without converting it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from gearsweep.common.errors import UsageError
from gearsweep.common.locations import PathLike
from gearsweep.planning.discovery import discover
from gearsweep.planning.naming import Found
from gearsweep_workers.contract.errors import BadInput
from gearsweep_workers.contract.facts import ModelFacts
from gearsweep_workers.files.members import Contents, Member
from gearsweep_workers.files.scratch import scratch_folder
from gearsweep_workers.jobs import fetching


def inspect(model: PathLike) -> ModelFacts:
    """Describe a model: its format, inputs, outputs, gears, operators and layouts."""
    from gearsweep_workers.convert.inspection import inspect_model

    with only_model(model) as member:
        return inspect_model(member.path, member.side_files())


@contextmanager
def only_model(model: PathLike) -> Iterator[Member]:
    """Fetch and unpack the one model that a user names."""
    files = discover([model], None)
    if len(files) > 1:
        raise UsageError(f"{model} holds {len(files)} files: name one, such as {files[0].source}")
    with ExitStack() as stack:
        try:
            contents = stack.enter_context(fetched_models(files[0]))
        except OSError as error:
            raise UsageError(f"cannot read {model}: {error}") from None
        if len(contents) != 1:
            example = f": name one, such as {min(contents)}" if contents else ""
            raise UsageError(f"{model} holds {len(contents)} models{example}")
        [member] = contents.values()
        if isinstance(member, BadInput):
            raise member
        yield member


@contextmanager
def fetched_models(file: Found) -> Iterator[Contents]:
    with scratch_folder() as scratch:
        contents = fetching.fetch(file.name, file.source, scratch)
        asked = {f"{file.name}/{member}" for member in file.members}
        yield {name: member for name, member in contents.items() if not asked or name in asked}
