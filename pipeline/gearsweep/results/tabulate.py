"""Makes a sweep's tables from its ledger."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from gearsweep.errors import UsageError
from gearsweep.planning.order import Order
from gearsweep.results import tables
from gearsweep.results.ledger import Ledger
from gearsweep.results.reproduce import reproduce_command
from gearsweep_workers.errors import ErrorKind, InvalidGear
from gearsweep_workers.gears.request import check_dim_names
from gearsweep_workers.jobs.job import Job
from gearsweep_workers.jobs.names import readable
from gearsweep_workers.jobs.settings import Rules
from gearsweep_workers.jobs.versions import versions
from gearsweep_workers.rows import Status


def tabulate(order: Order, ledger: Ledger, stale: Iterable[Job]) -> tables.Sweep:
    """Return the rows of an order's jobs, bar those that were stale and have not been renewed."""
    stale_names = {job.name for job in stale}
    job_of = dict(sorted(_models(ledger, order.jobs, stale_names), key=lambda pair: pair[0]))
    found = tables.split(ledger.results(job_of))
    # These columns can change while a model's outputs do not, so the ledger does not keep them.
    outcomes = (found["models"][key].to_pylist() for key in ("status", "dim_names"))
    commands = {
        name: reproduce_command(name, job, dim_names)
        for (name, job), status, dim_names in zip(job_of.items(), *outcomes, strict=True)
        if status == Status.FAILED
    }
    known = Rules({}, [(pattern, {}) for pattern in order.config.known_failures])
    found["models"] = _with_columns(
        found["models"],
        source=[readable(job.source) for job in job_of.values()],
        known_failure=[bool(known.matching(name)) for name in job_of],
        reproduce=[commands.get(name) for name in job_of],
    )
    if commands:
        gears = zip(*(found["gears"][key].to_pylist() for key in ("model", "status")), strict=True)
        column = [commands.get(name) if status == Status.FAILED else None for name, status in gears]
        found["gears"] = _with_columns(found["gears"], reproduce=column)
    return tables.Sweep(
        order.output.location,
        **found,
        settings=order.config.as_written(),
        versions=versions(),
        complete=stale_names <= ledger.renewed,
    )


def _models(ledger: Ledger, jobs: Sequence[Job], stale: set[str]) -> Iterator[tuple[str, Job]]:
    by_name: Mapping[str, Job] = {job.name: job for job in jobs}
    for name, receipt in ledger.receipts.items():
        job = by_name.get(receipt.job)
        if not job or not ledger.has_rows(name):
            continue
        if job.name in stale:
            is_current = name in ledger.renewed
        else:
            is_current = name == job.name or job.only in (None, name)
        if is_current:
            yield name, job


def _with_columns(table: pa.Table, **columns: list[Any]) -> pa.Table:
    for name, values in columns.items():
        index = table.schema.get_field_index(name)
        table = table.set_column(index, name, pa.array(values, table.schema.field(name).type))
    return table


def check_dims(models: pa.Table) -> None:
    """Refuse a `dim` name that none of the models that it was meant for has."""
    found: dict[str, set[str]] = defaultdict(set)
    unsure = set()
    columns = ("settings", "dim_names", "gear_type", "error_kind")
    for settings, names, gear_type, error_kind in zip(
        *(models[column].to_pylist() for column in columns), strict=True
    ):
        if '"dim":' in (settings or ""):
            for asked in json.loads(settings).get("dim", ()):
                found[asked].update(names)
                if not (names or gear_type or error_kind == ErrorKind.INVALID_GEAR):
                    unsure.add(asked)  # A model that was never read might have had it.
    try:
        for asked in found.keys() - unsure:
            check_dim_names([asked], found[asked])
    except InvalidGear as error:
        raise UsageError(str(error)) from None
