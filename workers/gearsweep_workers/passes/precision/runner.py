"""Running the forms of one model's gears in ONNX Runtime."""

from collections.abc import Callable, Collection, Mapping, Set
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.ir.graph import Model
from gearsweep_workers.ir.tensors import Array, Tensor
from gearsweep_workers.passes.precision.dialect import OnnxForm
from gearsweep_workers.passes.precision.network import Network
from gearsweep_workers.passes.precision.probes import NOT_RUN, with_peaks
from gearsweep_workers.passes.precision.rounding import truly_rounded
from gearsweep_workers.runtimes.compare import Outputs, flattened
from gearsweep_workers.runtimes.loading import Loader
from gearsweep_workers.runtimes.ort import CannotRun, Session
from gearsweep_workers.runtimes.ports import as_inputs_of

Feeds = Mapping[str, Array]
Probe = Callable[[Model, Set[str]], tuple[Model, dict[str, str]]]


def unmeasurable(cause: object) -> Unsupported:
    return Unsupported(
        f"its error cannot be measured, since ONNX Runtime does not run it ({cause}): "
        "give inputs with --data, or apply a rule with --precision_mode"
    )


def rounded_form(narrow: OnnxForm) -> OnnxForm:
    return narrow._replace(model=truly_rounded(narrow.model))


class Loaded:
    """A form with probes, which runs once for each set of inputs."""

    def __init__(self, model: Model, session: Session, readings: Mapping[str, str]) -> None:
        self._model, self._session, self._readings = model, session, readings
        self._runs: list[tuple[Feeds, dict[str, Any]]] = []

    def outputs(self, feeds: Feeds) -> Outputs:
        results = self._results(feeds)
        return flattened({name: results[name] for name in self._model.graph.outputs})

    def readings(self, feeds: Feeds) -> Outputs:
        results = self._results(feeds)
        read = ((name, results[probe]) for name, probe in self._readings.items())
        return {name: each for name, each in read if each.flat[0] != NOT_RUN}

    def _results(self, given: Feeds) -> dict[str, Any]:
        feeds = as_inputs_of(self._model, given)
        for earlier, results in self._runs:
            if all(x is earlier[n] or np.array_equal(x, earlier[n]) for n, x in feeds.items()):
                return results
        self._runs.append((feeds, results := self._session.run(feeds)))
        return results


class FormRunner:
    """Writes each form of a weight once for all gears."""

    def __init__(self, folder: Path) -> None:
        self._loader = Loader(folder)
        self._peak = cache(_peak)
        self._last_tried: dict[Model, Loaded] = {}

    def constant_peaks(self, network: Network) -> dict[str, float]:
        constants = network.model.constants
        return {name: self._peak(constants[name]) for name in network.readers if name in constants}

    def load(
        self, form: OnnxForm, probe: Probe, names: Collection[str], *, isolated: bool = False
    ) -> Loaded:
        model, probes = probe(form.model, set(map(form.name, names)))
        readings = {name: probes[form.name(name)] for name in names if form.name(name) in probes}
        try:
            return Loaded(form.model, self._loader.session(model, isolated=isolated), readings)
        except CannotRun as error:
            raise unmeasurable(error) from None

    def tried(self, form: OnnxForm, watched: Collection[str] = ()) -> Loaded:
        """Load a narrow form under true rounding, unless it was the last to be loaded."""
        if form.model not in self._last_tried:
            self._last_tried.clear()  # A session holds on to its memory.
            self._last_tried[form.model] = self.load(rounded_form(form), with_peaks, watched)
        return self._last_tried[form.model]


def _peak(tensor: Tensor) -> float:
    peak = 0.0
    for piece in tensor.pieces():
        own = max(piece.max(initial=0), -piece.min(initial=0))
        if not np.isfinite(own):
            own = np.abs(piece).max(initial=0, where=np.isfinite(piece))
        peak = max(peak, float(own))
    return peak
