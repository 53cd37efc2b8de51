"""What has been learnt of one gear so far, and the verdict that it comes to."""

from dataclasses import dataclass, field

import xxhash

from gearsweep_workers.contract.rows import Fingerprint, GearRow, Verdict
from gearsweep_workers.ir.tensors import Tensor
from gearsweep_workers.passes.gear import Gear
from gearsweep_workers.runtimes import tolerances
from gearsweep_workers.runtimes.compare import Outputs
from gearsweep_workers.verify.data import Batch
from gearsweep_workers.verify.fingerprints import fingerprints

_SEEDED = "seeded"
_MOST_NAMED = 3


@dataclass
class Evidence:
    is_run: bool = True
    doubts: dict[str, str] = field(default_factory=dict)
    """Why the gear is not proved: by the output that is not, or under the empty name."""
    remarks: dict[str, None] = field(default_factory=dict)
    max_error: float | None = None
    inputs: dict[str, None] = field(default_factory=dict)
    data_hash: str | None = None
    fingerprints: list[Fingerprint] = field(default_factory=list)
    amplified: set[str] = field(default_factory=set)
    """The digests of outputs that are off as a whole, and right in every part."""

    @classmethod
    def skipped(cls, reason: str) -> "Evidence":
        return cls(is_run=False, doubts={"": reason})

    @property
    def verdict(self) -> Verdict:
        if not self.is_run:
            return Verdict.SKIPPED
        return Verdict.INCONCLUSIVE if self.doubts else Verdict.PASSED

    def add_error(self, error: float) -> None:
        self.max_error = max(self.max_error or 0.0, error)

    def add_findings(self, other: "Evidence") -> None:
        """Take the error and the remarks of a further check, which proves nothing more."""
        self.remarks |= other.remarks
        if other.max_error is not None:
            self.add_error(other.max_error)

    def add_run(
        self, batch: Batch | None, outputs: Outputs, gear: Gear, chosen: float | None
    ) -> None:
        """Note a run's inputs. The first one's outputs are those that `diff` gets."""
        if not self.inputs:
            self.data_hash = digest(batch.feeds) if batch else None
            for name, tolerance in loose_tolerances(gear, outputs, chosen).items():
                self.fingerprints += fingerprints(name, outputs[name], tolerance)
        names = [sample.path.name for sample in batch.samples] if batch else [_SEEDED]
        self.inputs |= dict.fromkeys(names)

    def fill(self, row: GearRow, caveat: str | None) -> None:
        reasons = [*list(self.doubts.values())[:1], *self.remarks, caveat if self.is_run else None]
        row.verification = self.verdict
        row.verification_reason = "; ".join(filter(None, reasons)) or None
        row.verification_inputs = listed(list(self.inputs), ", ") or None
        row.verification_data_hash = self.data_hash
        row.max_error, row.fingerprints = self.max_error, self.fingerprints


def listed(texts: list[str], separator: str) -> str:
    rest = len(texts[_MOST_NAMED:])
    return separator.join(texts[:_MOST_NAMED]) + (f" and {rest} more" if rest else "")


def digest(arrays: Outputs) -> str:
    found = xxhash.xxh3_64()
    for name, array in sorted(arrays.items()):
        found.update(Tensor.of(array).proto(name).SerializeToString())
    return found.hexdigest()


def loose_tolerances(
    gear: Gear, outputs: Outputs, chosen: float | None, least: float = 0.0
) -> dict[str, float]:
    """Return how far each output may be from one that another machine computed."""
    least = max(least if chosen is None else 0.0, gear.narrowing.tolerance if gear.narrowing else 0)
    return tolerances.of_outputs(gear.standard, outputs, least, chosen)
