"""What follows the making of gears: verifying each, and then closing the model's rows."""

from __future__ import annotations

import math
import shutil
import time
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.contract.options import UNUSED_DATA
from gearsweep_workers.contract.receipts import Proof
from gearsweep_workers.contract.rows import NEEDS_FLOAT32, GearRow, Status
from gearsweep_workers.convert import records
from gearsweep_workers.convert.making import Remaker
from gearsweep_workers.convert.requirements import check_passed
from gearsweep_workers.convert.stages import model_stages
from gearsweep_workers.files import stores
from gearsweep_workers.sources.source import GearFactory

if TYPE_CHECKING:
    from gearsweep_workers.convert.open_model import OpenModel

_SECONDS_WORTH_SHARING = 0.3


def verify(model: OpenModel, deadline: float = math.inf) -> None:
    """Verify the waiting gears, but leave them to other tasks if they would pass the deadline."""
    draft, remaker, seconds = model.draft, Remaker(model), 0.0
    rows = {row.gear: row for row in draft.result.gears}
    while draft.waiting:
        left = len(draft.to_sample.union(draft.bases.keys() - draft.proofs) & {*draft.waiting})
        patience = max(deadline - time.monotonic(), _SECONDS_WORTH_SHARING)
        # The other gears' inputs follow from what the first has shown.
        if draft.proofs and left > 1 and seconds * left > patience:
            return
        row, start = rows[draft.waiting.pop(0)], time.monotonic()
        with model.log.failing(row):
            _verify_gear(model, row, remaker)
        seconds = time.monotonic() - start


def _verify_gear(model: OpenModel, row: GearRow, remaker: Remaker) -> None:
    draft, number, path = model.draft, row.gear, model.site.folder / str(row.path)
    options, proof = draft.options, draft.proofs.get(number)
    if options.verify:
        with model.log.stage("verify", number) as timing:
            timing.nodes_before = timing.nodes_after = draft.node_counts[number]
            draft.proofs[number] = proof or _proved(model, row, remaker)
            check_passed(row, options.require)
        timing.started, timing.seconds, timing.worker = draft.proofs[number].timing
    else:
        draft.proofs[number] = Proof(draft.bases[number])
    if number in draft.to_sample:
        try:
            model.verifier.first_styles = draft.proofs[min(draft.proofs)].styles
            gear = model.records.get(f"gear_{number}")
            vector: object = model.verifier.test_vector(path, gear, row)
        except Unsupported as error:
            vector = str(error)
        records.save(model.site.records / f"gear_{number}.sample", vector)


def _proved(model: OpenModel, row: GearRow, remaker: Remaker) -> Proof:
    draft, verifier, start = model.draft, model.verifier, time.time()
    verifier.first_styles = draft.proofs[min(draft.proofs)].styles if draft.proofs else None
    path, gear = model.site.folder / str(row.path), model.records.get(f"gear_{row.gear}")
    try:
        amplified = verifier.check_gear(path, gear, row, partial(remaker.history, row.gear))
    finally:
        draft.data_uses[row.gear] = uses = verifier.take_uses()
    timing = start, time.time() - start, model.site.worker
    return Proof(draft.bases[row.gear], verifier.styles, uses, amplified, timing)


def finish(model: OpenModel) -> None:
    """Check the model as a whole, give it its gears' status, and leave no file without a row."""
    draft, result, folder = model.draft, model.draft.result, model.site.folder
    for row in result.gears:
        if row.status != Status.OK:
            for name in filter(None, (row.path, row.tail_path)):
                (folder / name).unlink(missing_ok=True)
            row.path = row.tail_path = row.file_bytes = None
    for stage in model_stages(draft.options) if draft.bases else ():
        with model.log.failing(result.model):
            stage.check(model)
    if result.gears and (draft.options.data or model.member.test_data):
        result.model.notes += _data_notes(model)

    first = len(list(takewhile(lambda row: row.gear is None, result.stages)))
    result.stages[first:] = sorted(result.stages[first:], key=lambda r: (r.gear is None, r.gear))
    failed = [gear for gear in result.gears if gear.error_kind]
    if failed and result.model.status == Status.OK and (kind := failed[0].error_kind):
        which = f"{len(failed)} of {len(result.gears)} gears failed; gear {failed[0].gear}"
        result.model.fail(kind, f"{which}: {failed[0].error}", failed[0].error_stage)
        result.model.error_op = failed[0].error_op
        result.model.error_reason = failed[0].error_reason
    if len(failed) == len(result.gears) and not draft.options.dump_stages:
        shutil.rmtree(folder, ignore_errors=True)
    if needed := [name for row in failed for name in row.needs_float32]:
        lines = dict.fromkeys([*(draft.options.keep_dtype or "").splitlines(), *needed])
        stores.write_bytes(str(folder / NEEDS_FLOAT32), "".join(f"{n}\n" for n in lines).encode())


def _data_notes(model: OpenModel) -> list[str]:
    options = model.draft.options
    uses = [use for _, each in sorted(model.draft.data_uses.items()) for use in each]
    if (options.verify or uses) and isinstance(model.prepared, GearFactory):
        return model.verifier.data_notes(uses)
    return [f"{UNUSED_DATA}: no gear was verified"] if options.data else []
