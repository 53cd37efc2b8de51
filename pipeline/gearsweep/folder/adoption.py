"""Receipts for outputs that have none: those of release 0.1.0, and those whose ledger is lost.

They say which files are ours, and how good they are, but never that a model need not be redone.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

from gearsweep.planning.naming import parents
from gearsweep.results.flat_rows import rows
from gearsweep.results.tables import Sweep, in_parts, model_names
from gearsweep_workers.contract.receipts import Build, OutputFile, Receipt
from gearsweep_workers.contract.rows import GEARS_JSON, Status
from gearsweep_workers.files import stores
from gearsweep_workers.files.names import is_archive
from gearsweep_workers.jobs.output import Output, model_folder

_Row = Mapping[str, Any]


def from_format_1(entries: Iterable[_Row], output: Output) -> Iterable[Receipt]:
    """Read the first format's ledger, with the journal of a sweep that was killed."""
    receipts: dict[str, Receipt] = {}
    claims: dict[str, list[str]] = defaultdict(list)
    names = sorted(stores.list_names(output.journal))
    records = list(_lines(f"{output.journal}/{n}" for n in names if n.endswith(".records")))
    claimed = list(_lines(f"{output.journal}/{n}" for n in names if n.endswith(".claims")))
    recorded = {entry["receipt"]["name"] for entry in records}
    # A claim that was never recorded means that the model's files were being replaced.
    cut_short = [entry for entry in claimed if entry["receipt"]["name"] not in recorded]
    for entry in chain(entries, records, cut_short):
        old, result = entry["receipt"], entry["result"]
        name, folder = old["name"], f"{model_folder(old['name'])}/"
        sizes = {file["path"].removeprefix(folder): file["size"] for file in old["outputs"]}
        claims[name] += sizes
        receipt = Receipt(name=name, job=old["job"], origin=os.fsencode(old["source"]))
        if old["state"] == "claimed":
            receipts[name] = replace(receipt, is_recorded=False, loose=claims[name])
        elif result and result["model"] and result["model"]["model"]:
            build = _build(result["model"], result["gears"], sizes)
            receipts[name] = replace(receipt, builds=[build])
    return receipts.values()


def from_tables(tables: Sweep, output: Output) -> Iterator[Receipt]:
    for part in in_parts(tables, model_names(tables)):
        yield from _from_part(part, output)


def _from_part(tables: Sweep, output: Output) -> Iterator[Receipt]:
    gears_of = defaultdict(list)
    columns = ["model", "status", "inputs", "path", "tail_path", "compile_path"]
    for gear in tables.gears.select(columns).to_pylist():
        gears_of[gear["model"]].append(gear)
    artifacts_of = defaultdict(list)
    for name, path in rows(tables.backends, ("model", "path")):
        artifacts_of[name].append(path)
    for model in tables.models.to_pylist():
        name, gears = model["model"], gears_of[model["model"]]
        folder = model_folder(name)
        found = stores.list_files(f"{output.location}/{folder}")
        sizes = {path: stat.size for path, stat in found.items()}
        aside = (model["last_good_path"] or "").removeprefix(folder).strip("/")
        kept = {path: sizes.pop(path) for path in found if aside and aside in parents(path)}
        counted = sum(sizes.values()) - sizes.get(GEARS_JSON, 0)
        if counted != model["output_bytes"]:  # Then some of them are the user's.
            named = _named_paths(model, gears, artifacts_of[name])
            sizes = {p: n for p, n in sizes.items() if named.intersection((p, *parents(p)))}
        builds = [_build(model, gears, sizes)]
        if kept:
            files = [OutputFile(path[len(aside) + 1 :], size) for path, size in kept.items()]
            builds.append(Build(place=aside, files=files, is_whole=True))
        job = min(filter(is_archive, parents(name)), key=len, default=name)
        yield Receipt(name=name, job=job, origin=os.fsencode(model["source"] or ""), builds=builds)


def _named_paths(model: _Row, gears: list[_Row], artifacts: list[str | None]) -> set[str]:
    compiled = [row["compile_path"] for row in (model, *gears) if row["compile_path"]]
    written = [gear[column] for gear in gears for column in ("path", "tail_path")]
    paths = [model["merged_path"], *written, *compiled, *artifacts]
    paths += [f"{path}.log" for path in compiled]
    folder = f"{model_folder(model['model'])}/"
    named = {path.removeprefix(folder) for path in paths if path}
    return named and named | {"weights.bin", GEARS_JSON, "keep_dtype.txt"}


def _build(model: _Row, gears: list[_Row], sizes: Mapping[str, int]) -> Build:
    good = (gear for gear in gears if gear["status"] == Status.OK)
    return Build(
        content_hash=model["content_hash"],
        files=[OutputFile(path, size) for path, size in sizes.items()],
        started=model["started"],
        is_whole=model["status"] == Status.OK,
        good_gears=[str([port["shape"] for port in gear["inputs"]]) for gear in good],
    )


def _lines(files: Iterable[str]) -> Iterator[_Row]:
    for text in stores.map_over(stores.read_bytes, list(files)):
        for line in text.split(b"\n"):
            with suppress(ValueError):  # Empty, or cut short by the kill.
                yield json.loads(line)
