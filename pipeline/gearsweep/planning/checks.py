"""What must be right before a sweep changes anything. Some of it takes a look inside models."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from gearsweep.common.display import counted
from gearsweep.common.errors import UsageError, warn
from gearsweep.planning.config import Config
from gearsweep.planning.request import SweepRequest, matches_any, unmatched
from gearsweep.planning.traffic import check_columns
from gearsweep_workers.contract.errors import InvalidGear
from gearsweep_workers.contract.job import Job, ModelInfo
from gearsweep_workers.contract.settings import Layer
from gearsweep_workers.contract.traffic import Traffic
from gearsweep_workers.convert.checks import check_dim_names
from gearsweep_workers.files import stores
from gearsweep_workers.files.names import is_packed

Look = Callable[[Sequence[Job]], Iterable[tuple[Job, list[ModelInfo]]]]
"""Has the workers read these files."""

_BATCH_GROWTH = 4


def check_globs(config: Config, names: Sequence[str]) -> None:
    strays = unmatched(config, names)
    if config.blocks and not matches_any(config, names):
        raise UsageError(f"{strays[0]}: the models have names such as {min(names)!r}")
    warn(*strays)


def no_models(request: SweepRequest) -> UsageError:
    which = f" that match --only {', '.join(request.only)}" if request.only else ""
    return UsageError(f"there are no models in {', '.join(request.sources)}{which}")


def holds_a_model(jobs: Sequence[Job], look: Look) -> bool:
    """Say whether a sweep will have a row. Only packed files may turn out to give none."""
    if not all(is_packed(job.name) for job in jobs):
        return True
    for job in sorted(jobs, key=lambda job: (_remembered(job) is None, job.size)):
        models = _remembered(job)
        if models is None:
            [(_, models)] = look([job])
        if any(model.name == job.name or job.wants(model.name) for model in models):
            return True
    return False


def check_dims(jobs: Sequence[Job], look: Look) -> None:
    """Refuse a `dim` name or a traffic column that none of the models that it was meant for has."""
    try:
        for asked, names in _find_dims(jobs, look, lambda layer: layer.get("dim", ())).items():
            check_dim_names([asked], names)
    except InvalidGear as error:
        raise UsageError(str(error)) from None
    sharing: dict[Traffic, list[Job]] = defaultdict(list)
    for job in jobs:
        for traffic in filter(None, {layer.get("traffic") for layer in _layers(job)}):
            sharing[traffic].append(job)
    for traffic, its_jobs in sharing.items():
        if found := _find_dims(its_jobs, look, partial(_titles, traffic)):
            check_columns(traffic, set().union(*found.values()))


def _layers(job: Job) -> list[Layer]:
    return job.rules.layers() if job.rules else [vars(job.settings.options)]


def _titles(traffic: Traffic, layer: Layer) -> list[str]:
    return [*traffic.columns, *traffic.faults] if layer.get("traffic") is traffic else []


def _find_dims(
    jobs: Sequence[Job], look: Look, asked_by: Callable[[Layer], Iterable[str]]
) -> dict[str, set[str]]:
    """Return, for each name that is asked for, the dims of the models that it was meant for.

    Models are read, the smallest first, only until each name has turned up.
    """
    unread: dict[str, list[Job]] = defaultdict(list)
    found: dict[str, set[str]] = defaultdict(set)

    def learn(job: Job, models: Iterable[ModelInfo]) -> None:
        for name, names in _dim_names(job, models):
            for asked in asked_by(vars(job.settings_of(name).options)):
                found[asked].update(names)

    for job in sorted(jobs, key=lambda job: job.weight_bytes):
        dims = {asked for layer in _layers(job) for asked in asked_by(layer)}
        if all(asked in found.get(asked, ()) for asked in dims):
            continue
        if (models := _remembered(job)) is not None:
            learn(job, models)
        else:
            for asked in dims:
                unread[asked].append(job)

    read: set[str] = set()
    count = 1
    while unread := {d: left for d, left in unread.items() if left and d not in found.get(d, ())}:
        batch = {job.name: job for left in unread.values() for job in left[:count]}
        for job, models in look([job for name, job in batch.items() if name not in read]):
            learn(job, models)
        read.update(batch)
        unread = {asked: left[count:] for asked, left in unread.items()}
        count *= _BATCH_GROWTH
    return found


def check_names(request: SweepRequest, jobs: Sequence[Job], look: Look) -> None:
    """See to it that no model takes the name of another without a word."""
    displaced = (
        receipt
        for job in jobs
        for name, receipt in job.previous.items()
        if receipt.source != job.source and receipt.stored and job.wants(name)
    )
    if request.force:
        return
    if request.is_conversion:
        taken = {receipt.name: receipt for receipt in displaced}
        for model in (model for _, models in look(jobs if taken else ()) for model in models):
            old = taken.get(model.name)
            if old and all(build.content_hash != model.content_hash for build in old.stored):
                raise UsageError(
                    f"{request.output.location} has the gears of another {model.name}, from "
                    f"{old.source}: choose another --out, or replace them with --force"
                )
    elif (old := next(displaced, None)) and stores.stat(old.source):  # Else they only moved.
        count = 1 + sum(1 for _ in displaced)
        warn(
            f"the folder knows {counted(count, 'model')} of these names from elsewhere, "
            f"such as {old.source}: those that differ are replaced"
        )


def _dim_names(job: Job, models: Iterable[ModelInfo]) -> Iterator[tuple[str, list[str]]]:
    """A model that cannot be read just now is taken to be as it last was."""
    for model in models:
        if model.dim_names is not None:
            yield model.name, model.dim_names
        else:
            for name in job.previous if model.name == job.name else [model.name]:
                if (old := job.previous.get(name)) and old.dim_names is not None:
                    yield name, old.dim_names


def _remembered(job: Job) -> list[ModelInfo] | None:
    """Return what the folder knows of a file's models, if it has not changed since."""
    own = job.previous.get(job.name)
    names = job.members or ([job.name] if not own or own.members is None else own.members)
    models = []
    for name in (job.name, *names):
        old = job.previous.get(name)
        if not (old and old.is_recorded and job.stamp):
            return None
        # A passing fault may have kept a model from being read.
        is_known = old.members is not None or old.builds[0].key
        if not is_known or (old.source, old.stamp) != (job.source, job.stamp):
            return None
        models.append(ModelInfo(name, dim_names=old.dim_names))
    return models[1:]
