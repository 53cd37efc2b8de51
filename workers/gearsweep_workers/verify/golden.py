"""Holding a gear to the results that came with the user's data."""

import math

from gearsweep_workers.contract.errors import InvalidGear, Mismatch
from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.passes.gear import Gear
from gearsweep_workers.runtimes.compare import Outputs, compare
from gearsweep_workers.runtimes.ort import CannotRun
from gearsweep_workers.runtimes.tolerances import OTHER_FRAMEWORK
from gearsweep_workers.verify.data import Batch
from gearsweep_workers.verify.evidence import Evidence, listed, loose_tolerances
from gearsweep_workers.verify.reference import Expected, Reference
from gearsweep_workers.verify.runners import GearRunner
from gearsweep_workers.verify.signs import has_no_number, is_flat


def check_golden(
    reference: Reference, case: Expected, batch: Batch, outputs: Outputs, evidence: Evidence
) -> None:
    """Golden results that do not stack, as when samples share a quantiser's scale, still hold
    the source, which holds the gear."""
    named = {name for sample in batch.samples for name in sample.golden}
    for name in sorted(named & case.noisy):
        evidence.remarks[f"output {name!r} is random, and was not held to its golden result"] = None
    steady = {name: x for name, x in outputs.items() if name not in case.noisy}
    golden = batch.golden_like(steady)
    tolerances = golden_tolerances(reference.gear, outputs, reference.options)
    error_size, fault = compare(golden, steady, tolerances, reference.gear.leeway)
    for sample in batch.samples if fault or (named & steady.keys()) - golden.keys() else ():
        if own := reference.misses(sample, case.noisy, tolerances):
            raise Mismatch(
                f"against the golden results of {sample.path.name}, {fault or own}. The source "
                "misses them too: check the data, or set `tolerance`",
                error_size if fault else math.inf,
            )


def check_without_source(reference: Reference, runner: GearRunner, evidence: Evidence) -> bool:
    """Run a gear on all the data that fits it. Say whether golden results prove every output."""
    gear, options = reference.gear, reference.options
    outputs: Outputs = {}
    proved: set[str] = set()
    for batch in reference.data.batches(gear, reference.maker):
        try:
            outputs = runner.run(batch.feeds)
        except CannotRun as error:
            changed = listed(gear.changed_dims, ", ")
            raise InvalidGear(f"it fails on {batch} once {changed}: {error}") from None
        reference.data.record(batch)
        golden = batch.golden_like(outputs)
        tolerances = golden_tolerances(gear, outputs, options)
        error_size, fault = compare(golden, outputs, tolerances, gear.leeway)
        if fault:
            raise Mismatch(f"against the golden results of {batch}, {fault}", error_size)
        proved |= informative(golden)
        evidence.add_run(batch, outputs, gear, options.tolerance)
        if golden:
            evidence.add_error(error_size)
    return bool(proved) and proved.issuperset(outputs)


def informative(golden: Outputs) -> set[str]:
    """Return the results that a wrong gear would be unlikely to give."""
    return {n for n, x in golden.items() if not ((x.size > 1 and is_flat(x)) or has_no_number(x))}


def golden_tolerances(gear: Gear, outputs: Outputs, options: ModelOptions) -> dict[str, float]:
    return loose_tolerances(gear, outputs, options.tolerance, OTHER_FRAMEWORK)
