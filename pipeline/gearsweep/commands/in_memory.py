"""`make_gears`: a conversion whose model and gears are ModelProtos."""

import atexit
import os
from pathlib import Path
from typing import Unpack

import onnx
from google.protobuf.message import EncodeError

from gearsweep.commands.progress import Progress
from gearsweep.commands.sweeps import sweep
from gearsweep.common.errors import UsageError
from gearsweep.common.keywords import Options
from gearsweep.common.locations import PathLike
from gearsweep.planning.request import SweepRequest, read_request
from gearsweep.results.tables import Sweep
from gearsweep.scheduling.local_pool import LocalPool
from gearsweep.scheduling.scheduler import Scheduler
from gearsweep_workers.contract.errors import ErrorKind, ModelError
from gearsweep_workers.files.scratch import scratch_folder
from gearsweep_workers.jobs import machine


def make_gears(
    model: onnx.ModelProto | PathLike, **options: Unpack[Options]
) -> list[onnx.ModelProto]:
    """Return a model's gears, in order, each with its weights. Raise ModelError if one fails.

    A gear that could not be verified fails too, unless `verify` is False.
    """
    if options.get("merge") or options.get("emit") not in (None, "onnx"):
        raise UsageError("make_gears returns single ONNX gears: for merge or emit, call convert")
    if options.get("verify") is not False:
        asked = options.get("require") or ()
        options["require"] = ["passed", *([asked] if isinstance(asked, str) else asked)]
    options["emit"] = "onnx"
    with scratch_folder() as scratch:
        source = _saved(model, scratch) if isinstance(model, onnx.ModelProto) else model
        request = read_request([source], scratch / "out", None, options, is_conversion=True)
        if len(request.files) > 1 or len((made := _swept(request)).models) > 1:
            raise UsageError(f"{source} holds several models: name one")
        for row in (*made.gears.to_pylist(), *made.models.to_pylist()):
            if row["error_kind"]:
                error = ModelError(
                    f"gear {row['gear']}: {row['error']}" if "gear" in row else row["error"]
                )
                error.kind = ErrorKind(row["error_kind"])
                raise error
        if any(made.gears["tail_path"].to_pylist()):
            raise UsageError("make_gears returns single gears, and these need a tail: call convert")
        return [onnx.load(f"{made.location}/{path}") for path in made.gears["path"].to_pylist()]


def _saved(model: onnx.ModelProto, scratch: Path) -> Path:
    if any(map(onnx.external_data_helper.uses_external_data, model.graph.initializer)):
        raise UsageError("this ModelProto was loaded without its weights: give the model's path")
    (path := scratch / "source/model.onnx").parent.mkdir()
    try:
        path.write_bytes(model.SerializeToString())
    except EncodeError:
        raise UsageError("a ModelProto of over 2 GB must be saved: give its path") from None
    return path


class _WarmPool(LocalPool):
    """Its processes outlive a sweep, since their start takes most of a small model's time."""

    def __init__(self) -> None:
        super().__init__(machine.cores(), busy=1, verifies=True)
        self.environment = dict(os.environ)

    def close(self) -> None:
        """Stay for the next sweep."""

    def end(self) -> None:
        super().close()


_idle: list[_WarmPool] = []
"""Each call takes a pool for itself, so threads may call at once."""
os.register_at_fork(after_in_child=_idle.clear)


@atexit.register
def end_idle_workers() -> None:
    while _idle:
        _idle.pop().end()


def _swept(request: SweepRequest) -> Sweep:
    try:
        pool = _idle.pop()
    except IndexError:
        pool = _WarmPool()
    if pool.environment != dict(os.environ):  # Such as a store's credentials.
        pool.end()
        pool = _WarmPool()
    try:
        made = sweep(request, Scheduler(request, pool), Progress(False))
    except BaseException:
        pool.end()  # It may still be at work.
        raise
    _idle.append(pool)
    return made
