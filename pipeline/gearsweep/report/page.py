"""Putting the page together. Every value reaches it as JSON, and its script inserts only text."""

import base64
import hashlib
import json
from collections import defaultdict
from collections.abc import Container
from importlib import resources
from string import Template
from typing import Any

import pyarrow as pa

from gearsweep.changes.causes import libraries_text
from gearsweep.changes.compare import compare
from gearsweep.changes.incomplete import incomplete
from gearsweep.changes.kinds import ChangeKind, Thresholds
from gearsweep.common.batches import json_pieces
from gearsweep.report import timing
from gearsweep.report.listing import listed_models, totals
from gearsweep.results.blockers import Blocker, blockers
from gearsweep.results.failures import FailureGroup, failure_groups
from gearsweep.results.flat_rows import ports_text, rows
from gearsweep.results.padding import by_dim, verdict_text
from gearsweep.results.parquet import replacing
from gearsweep.results.tables import Sweep, in_parts

_SCRIPTS = ("elements", "view", "filters", "charts", "details", "models", "page")
_SIDES = ("inputs", "outputs")
_OUTCOME = ("model", "status", "error_kind", "error", "notes")
_MODEL_COLUMNS = (
    *_OUTCOME,
    "reproduce",
    "known_failure",
    "last_good_path",
    "format",
    "gear_type",
    "source_bytes",
    "output_bytes",
    "seconds",
    "started",
    "worker",
    "peak_memory_bytes",
    "merged_verification",
    "compiler_version",
    "soc",
    "device_memory_bytes",
    "waste",
    "waste_powers_of_two",
    "waste_one_fewer",
    "waste_one_more",
)
_GEAR_COLUMNS = (
    *_OUTCOME,
    "gear",
    "verification",
    "verification_reason",
    "max_error",
    "nodes",
    "conversions",
    "conversions_before",
    "dynamic_tensors",
    "dynamic_causes",
    "flops",
    "peak_activation_bytes",
    "precision",
    "narrow_weight_share",
    "narrow_flop_share",
    "kept_nodes",
    "needs_float32",
    "blocked_nodes",
    "tail_path",
    "context",
    "chunk",
)
_BACKEND_COLUMNS = (
    "model",
    "gear",
    "backend",
    "version",
    "error_kind",
    "error",
    "verification",
    "verification_reason",
    "max_error",
    "latency_seconds",
    "metrics",
    "cpu_nodes",
)


def write_report(
    sweep: Sweep, baseline: Sweep | None = None, thresholds: Thresholds | None = None
) -> str:
    """Write `report.html` into the sweep's folder, and return its location."""
    failures = failure_groups(sweep)
    changes = compare(baseline, sweep, thresholds or {}) if baseline else []
    listed = listed_models(sweep, failures, changes)
    missing = sum(change.kind == ChangeKind.MISSING for change in changes)
    data = {
        "name": _name(sweep),
        "location": sweep.location,
        "complete": sweep.complete,
        "warnings": incomplete(sweep=sweep, baseline=baseline),
        "versions": sweep.versions,
        "settings": json.loads(json.dumps(sweep.settings), parse_constant=str),  # As for max_error.
        "totals": totals(sweep),
        "unlisted": len(sweep.stored["models"]) + missing - len(listed),
        "blockers": [_group(each, listed) for each in blockers(sweep)],
        "causes": len(failures),
        "failures": [_group(group, listed) for group in failures if group.models[0] in listed],
    }
    if baseline:
        data["baseline"] = {
            "name": _name(baseline),
            "libraries": libraries_text(baseline, sweep),
            "changed": len({change.model for change in changes}),
            "regressed": len({change.model for change in changes if change.regression}),
            "changes": [change.as_dict() for change in changes if change.model in listed],
        }
    start, end = _frame()
    location = f"{sweep.location}/report.html"
    with replacing(location) as [draft], draft.open("w", encoding="utf-8") as file:
        file.write(start)
        for piece in json_pieces(data, "parts", map(_part, in_parts(sweep, listed))):
            file.write(piece.replace("<", "\\u003c"))
        file.write(end)
    return location


def _group(group: FailureGroup | Blocker, listed: Container[str]) -> dict[str, Any]:
    models = [name for name in group.models if name in listed]
    return vars(group) | {"count": len(group.models), "models": models}


def _part(sweep: Sweep) -> dict[str, Any]:
    models = sweep.stored["models"].read([*_MODEL_COLUMNS, "compile_log", "padding"])
    gears = sweep.stored["gears"].read([*_GEAR_COLUMNS, "compile_log", *_SIDES])
    return {
        "models": _columns(models, _MODEL_COLUMNS) | {"padding": _padding(models)},
        "gears": _columns(gears, _GEAR_COLUMNS)
        | {side: ports_text(gears[side], typed=True).to_pylist() for side in _SIDES},
        "backends": _columns(sweep.backends, _BACKEND_COLUMNS),
        "stages": _seconds_by_stage(sweep, models["model"].to_pylist()),
        **timing.spans_and_kept(sweep),
    }


def _name(sweep: Sweep) -> str:
    return sweep.location.rpartition("/")[2]


def _columns(table: pa.Table, names: tuple[str, ...]) -> dict[str, list[Any]]:
    columns = {name: table[name].to_pylist() for name in names}
    if "max_error" in columns:  # As text, because JSON has no infinity.
        columns["max_error"] = [error and f"{error:.2g}" for error in columns["max_error"]]
    # The log of a run that worked would only make the page large.
    logs = rows(table, ("error_kind", "log" if "log" in table.column_names else "compile_log"))
    columns["log"] = [log if has_failed else None for has_failed, log in logs]
    return columns


def _padding(models: pa.Table) -> list[list[tuple[bool | None, str]]]:
    dims = map(by_dim, models["padding"].to_pylist())
    return [[(found["safe"], verdict_text(found)) for found in each.values()] for each in dims]


def _seconds_by_stage(sweep: Sweep, models: list[str]) -> dict[str, list[float]]:
    """Return, for each stage, the seconds of each model."""
    places = {model: place for place, model in enumerate(models)}
    totals: dict[str, list[float]] = defaultdict(lambda: [0] * len(places))
    for model, stage, seconds in sweep.stored["stages"].rows("model", "stage", "seconds"):
        totals[stage][places[model]] += seconds
    return {stage: [round(each, 4) for each in seconds] for stage, seconds in totals.items()}


def _frame() -> list[str]:
    """Return the page's text before its data, and after."""

    def read(name: str) -> str:
        return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")

    script = '"use strict";\n' + "\n".join(read(f"{name}.js") for name in _SCRIPTS)
    values = {
        "style": read("page.css"),
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    return [Template(text).substitute(values) for text in read("page.html").split("$data")]
