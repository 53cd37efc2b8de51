"""The gate that `require` sets."""

from collections.abc import Collection

from gearsweep_workers.contract.errors import Unmet
from gearsweep_workers.contract.rows import GearRow, Verdict


def check_static(row: GearRow, required: Collection[str], advice: str | None = None) -> None:
    if "static" in required and row.dynamic_tensors:
        why = "; ".join(filter(None, (*row.dynamic_causes[:1], advice)))
        count = row.dynamic_tensors
        raise Unmet(f"`static` is required, but {count} of its tensors have no fixed shape: {why}")


def check_passed(row: GearRow, required: Collection[str]) -> None:
    if "passed" in required and row.verification != Verdict.PASSED:
        raise Unmet(
            f"`passed` is required, but the gear is {row.verification}: {row.verification_reason}"
        )
