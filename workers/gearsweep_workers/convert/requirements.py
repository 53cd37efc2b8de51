"""The gate that `require` sets."""

from collections.abc import Collection, Sequence

from gearsweep_workers.contract.errors import Unmet
from gearsweep_workers.contract.rows import BackendRow, GearRow, Verdict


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


def off_the_npu(rows: Sequence[BackendRow]) -> str | None:
    """Say why a gear with these back ends' rows is not known to run wholly on an NPU."""
    for row in rows:
        if row.cpu_nodes is None:
            return f"the back end {row.backend!r} does not report what it leaves on the CPU"
        if nodes := row.cpu_nodes:
            first = f"{nodes[0].type} {nodes[0].name!r}"
            rest = f" and {len(nodes) - 1} more" if nodes[1:] else ""
            return f"the back end {row.backend!r} leaves {first}{rest} on the CPU"
    return None if rows else "no back end compiled it"
