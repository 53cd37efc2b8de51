"""The stages that take a model's gears together, and not one at a time."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from gearsweep_workers.contract.rows import Verdict
from gearsweep_workers.passes.gear import Gear

if TYPE_CHECKING:
    from gearsweep_workers.convert.open_model import OpenModel


class ModelStage:
    """Its steps may be done by different tasks, so it keeps what it finds in the model's draft."""

    def plan(self, model: OpenModel) -> None:
        """Change the options, before any gear is made."""

    def make(self, model: OpenModel) -> None:
        """Write a further file, once the gears are written."""

    def check(self, model: OpenModel) -> None:
        """Fill in the model's row, once the gears are verified."""


class Traffic(ModelStage):
    def plan(self, model: OpenModel) -> None:
        from gearsweep_workers.convert.traffic import choose_gears

        draft = model.draft
        draft.options, draft.seen = choose_gears(model.source, draft.options, draft.result.model)


class Padding(ModelStage):
    def check(self, model: OpenModel) -> None:
        from gearsweep_workers.verify.padding import PaddingCheck

        if gears := list(map(_uncut, _good_gears(model))):
            with model.log.stage("padding"):
                where = model.site.scratch, model.site.threads, model.site.memory
                check = PaddingCheck(model.factory, model.verifier, model.draft.options, *where)
                model.draft.result.model.padding = check.verdicts(gears, model.draft.seen)


class Merge(ModelStage):
    def make(self, model: OpenModel) -> None:
        if any(row.tail_path for row in model.draft.good_gears):
            note = "no merged model was written, because a gear has a tail"
            model.draft.result.model.notes.append(note)
        elif len(gears := _good_gears(model)) == len(model.draft.result.gears):
            with model.log.stage("merge") as timed:
                merged = model.factory.merged([gear.model for gear in gears])
                timed.nodes_after = merged.node_count()
                model.draft.result.model.merged_path = model.write(merged, "merged").name
            model.records.put("merged", Gear(merged))

    def check(self, model: OpenModel) -> None:
        draft, row, gears = model.draft, model.draft.result.model, _good_gears(model)
        name, row.merged_path = row.merged_path, None
        try:
            if len(gears) < len(draft.result.gears):
                row.notes.append("no merged model was written, because a gear failed")
            elif name:
                row.merged_verification = Verdict.SKIPPED
                if draft.options.verify:
                    merged = model.records.get("merged").model
                    alone = [
                        (each.verification, draft.proofs[each.gear]) for each in draft.good_gears
                    ]
                    with model.log.stage("verify", before=merged):
                        path = model.site.folder / name
                        model.verifier.check_merged(path, merged, gears, alone, row)
                row.merged_path = name
        finally:
            if name and not row.merged_path:
                (model.site.folder / name).unlink(missing_ok=True)


def _good_gears(model: OpenModel) -> list[Gear]:
    return [model.records.get(f"gear_{row.gear}") for row in model.draft.good_gears]


def _uncut(gear: Gear) -> Gear:
    """Return a gear with its tail, whose ports are still counted as they were written."""
    return replace(gear.tail.whole, port_perms=gear.port_perms) if gear.tail else gear
