"""Running a source, no more often than its gears need."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.ir.graph import Model
from gearsweep_workers.ops.operators import is_random
from gearsweep_workers.passes.gear import Batching
from gearsweep_workers.runtimes.compare import Outputs, flattened
from gearsweep_workers.runtimes.ort import CannotRun, Session
from gearsweep_workers.verify.evidence import digest
from gearsweep_workers.verify.feeds import Feeds
from gearsweep_workers.verify.runners import in_source_batches, joined

_REMEMBERED_BYTES = 1 << 27


class SourceRunner:
    def __init__(self, model: Model, load: Callable[[], Session]) -> None:
        self.is_random = any(map(is_random, model.graph.walk()))
        self._load = load
        self._samples: dict[str, dict[str, Any]] = {}
        """A rebatched gear's first samples are those of the smaller gears."""
        self._room = 0 if self.is_random else _REMEMBERED_BYTES

    @cached_property
    def session(self) -> Session | CannotRun:
        try:
            return self._load()
        except CannotRun as error:
            return CannotRun(error)

    def run(self, feeds: Feeds, batching: Batching | None) -> Outputs:
        """Run the source, at its own batch size as often as it takes to cover the gear's."""
        if isinstance(session := self.session, CannotRun):
            raise Unsupported(f"ONNX Runtime cannot load the source: {session}")
        if not batching:
            return flattened(session.run(feeds))
        samples = in_source_batches(feeds, batching)
        return joined([self._sample(session, each) for each in samples], batching)

    def _sample(self, session: Session, feeds: Feeds) -> dict[str, Any]:
        if (key := digest(feeds)) in self._samples:
            return self._samples[key]
        results = session.run(feeds)
        if (size := sum(x.nbytes for x in flattened(results).values())) < self._room:
            self._samples[key], self._room = results, self._room - size
        return results
