"""Timing each stage, and turning what goes wrong in one into a row's error."""

import logging
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gearsweep_workers.contract.errors import ErrorKind, ModelError
from gearsweep_workers.contract.faults import Lost
from gearsweep_workers.contract.rows import ModelResult, Outcome, StageRow
from gearsweep_workers.ir.graph import Model

_logger = logging.getLogger("gearsweep.stages")


class StageLog:
    def __init__(self, result: ModelResult, worker: str | None = None) -> None:
        self.result, self._worker = result, worker
        self._current = "read"

    @contextmanager
    def stage(
        self, name: str, gear: int | None = None, before: Model | None = None
    ) -> Iterator[StageRow]:
        row = StageRow(model=self.result.model.model, gear=gear, stage=name, worker=self._worker)
        row.started = time.time()
        row.nodes_before = row.nodes_after = before.node_count() if before else None
        self.result.stages.append(row)
        self._current = name
        _logger.debug(name)  # So that a sandbox can say where it hung or crashed.
        start = time.perf_counter()
        try:
            yield row
        finally:
            row.seconds = time.perf_counter() - start

    @contextmanager
    def failing(self, outcome: Outcome) -> Iterator[None]:
        """Record any failure on a row, except the machine's own, such as a full disk."""
        try:
            yield
        except (OSError, Lost):
            raise
        except Exception as error:
            kind, cause = _explained(error)
            blamed = error.stage if isinstance(error, ModelError) else None
            outcome.fail(kind, f"{self._current}: {cause}", blamed or self._current)
            if isinstance(error, ModelError):
                outcome.error_op, outcome.error_reason = error.op, error.reason


def _explained(error: Exception) -> tuple[ErrorKind, str]:
    if isinstance(error, ModelError):
        return error.kind, str(error)
    if isinstance(error, MemoryError):
        advice = "raise --memory or use smaller gears"
        return ErrorKind.OUT_OF_MEMORY, f"out of memory ({error}): {advice}"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return ErrorKind.INTERNAL, (
        f"{error!r} at {Path(frame.filename).name}:{frame.lineno}. "
        "This is a fault in gearsweep: please report it"
    )
