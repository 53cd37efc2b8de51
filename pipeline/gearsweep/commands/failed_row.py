"""From a failed row of a sweep to a model and a check that `reduce` can start from."""

import json
import sys
from collections import ChainMap
from pathlib import Path
from typing import Any, NamedTuple

from gearsweep.commands.api import convert
from gearsweep.commands.failing_check import Command
from gearsweep.common.errors import UsageError
from gearsweep.common.toml_text import toml_value
from gearsweep.folder.ledger import Ledger
from gearsweep.results.tables import Sweep, load, only_models
from gearsweep_workers.contract.declaring import Topic
from gearsweep_workers.contract.options import COMPANIONS, TRAFFIC_LIMITS
from gearsweep_workers.contract.rows import Status
from gearsweep_workers.contract.settings import MODEL_KEYS, matches
from gearsweep_workers.jobs.output import Output

# These make a gear's graph of its source, and would not fit a part of that graph.
_SHAPING_TOPICS = (Topic.PORTS, Topic.GEARS, Topic.TRAFFIC, Topic.FIXED_SIZES)
_SHAPING = {key for key, option in MODEL_KEYS.items() if option.topic in _SHAPING_TOPICS}
_SHAPING -= {"check_padding"}
_FEEDING = {"values", "data"}
_NO_PART = {"merge", "emit", "dump_level", "dump_stages", "check_padding"}
_EARLY_STAGES = ("read", "plan", "gears")


class FailedRow(NamedTuple):
    model: str
    options: dict[str, Any]
    """What chooses its inputs."""
    command: Command
    error_kind: str


def failed_row(folder: str, name: str | None, number: int | None, scratch: Path) -> FailedRow:
    sweep = load(folder)
    failed = {model for model, kind in sweep.stored["models"].rows("model", "error_kind") if kind}
    if name not in failed and (name or len(failed) != 1):
        which = f"name one with --model, such as {min(failed)}" if failed else "nothing to reduce"
        raise UsageError(f"{sweep.location} has {len(failed)} failed models: {which}")
    own = only_models(sweep, [name or min(failed)])
    [model], gears = own.models.to_pylist(), own.gears.to_pylist()
    broken = [g for g in gears if g["status"] == Status.FAILED and number in (None, g["gear"])]
    if number is not None and not broken:
        raise UsageError(f"gear {number} of {model['model']} did not fail")
    row = next(iter(broken), model)

    source, file_name = _source_of(sweep, model)
    settings = _with_limits(json.loads(model["settings"] or "{}"), sweep, model["model"], file_name)
    shapes, number = _source_shapes(row), row.get("gear", 0)
    if "traffic" in settings:  # They hold only its digest, and the row has the gear that it chose.
        dropped = {"traffic", *TRAFFIC_LIMITS, *COMPANIONS["traffic"]}
        settings = {key: value for key, value in settings.items() if key not in dropped}
        if shapes := shapes or next(map(_source_shapes, gears), {}):
            settings["gears"], number = [shapes], 0
    shaping, feeding = (
        {k: settings[k] for k in keys if k in settings} for keys in (_SHAPING, _FEEDING)
    )
    later = {k: v for k, v in settings.items() if k not in _SHAPING | _FEEDING | _NO_PART}
    if row["error_stage"] in _EARLY_STAGES:
        feeding |= {"gears": [shapes]} if shapes else {}
    else:
        if dims := shaping.get("dim"):  # Those of other models would be taken for misspelt.
            shaping["dim"] = {
                dim: sizes for dim, sizes in dims.items() if dim in model["dim_names"]
            }
        made = convert(source, scratch / "gears", verify=False, emit="onnx", **shaping)
        if not (path := made.gears["path"].to_pylist()[number:][:1]) or not path[0]:
            raise UsageError(f"the gear can no longer be made: {made.models['error'][0]}")
        source = f"{made.location}/{path[0]}"

    words = [sys.executable, "-m", "gearsweep", "convert", "--force"]
    words += [word for key in later for word in ("--set", f"{key} = {toml_value(later[key])}")]

    def command(candidate: Path, inputs: Path, out: Path) -> list[str]:
        return [*words, str(candidate), "--data", str(inputs), "--out", str(out)]

    return FailedRow(source, feeding, command, row["error_kind"])


def _source_of(sweep: Sweep, model: dict[str, Any]) -> tuple[str, str]:
    """Return where a model is, and the name of its file, which may be an archive."""
    # A table holds only text, and a path need not be text.
    if entry := Ledger(Output(sweep.location), sweep).entries.get(model["model"]):
        receipt = entry.receipt()
        return receipt.source + receipt.name.removeprefix(receipt.job), receipt.job
    return model["source"], model["model"]


def _with_limits(settings: dict[str, Any], sweep: Sweep, *names: str) -> dict[str, Any]:
    """Add the config's limits on time and memory. A row lacks them, and may have failed by them."""
    blocks = sweep.settings.get("models", ())
    own = [block for block in blocks if any(matches(name, block["match"]) for name in names)]
    config = ChainMap(*reversed(own), sweep.settings)
    limits = {key: config[key] for key in ("timeout", "memory") if key in config}
    if "compile" in settings and "compile" in config:
        limits["compile"] = settings["compile"] | {"timeout": config["compile"]["timeout"]}
    return settings | limits


def _source_shapes(row: dict[str, Any]) -> dict[str, list[int]]:
    shapes = {port["name"]: port["shape"] for port in row.get("inputs", ())}
    for port in row.get("transposed_ports", ()):
        if shape := shapes.get(port["name"]):
            shapes[port["name"]] = [
                size for _, size in sorted(zip(port["perm"], shape, strict=True))
            ]
    return shapes
