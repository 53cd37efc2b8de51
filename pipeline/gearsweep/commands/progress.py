"""Tells the user how a sweep is going: a bar on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import os
import shutil
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import groupby, islice
from operator import itemgetter
from typing import TYPE_CHECKING, TextIO

from gearsweep.common.display import counted, printable, shortened, some
from gearsweep_workers.contract.job import Report
from gearsweep_workers.contract.options import (
    MIXES_SAMPLES,
    NO_CACHE,
    ONE_CACHE_LENGTH,
    PASSED_OVER,
    UNUSED_DATA,
)
from gearsweep_workers.contract.rows import Status, Verdict
from gearsweep_workers.files import stores

if TYPE_CHECKING:
    from gearsweep.results.stored_table import StoredTable
    from gearsweep.results.tables import Sweep

_MOST_CAUSES = 5
_PLAIN_WIDTH, _LONGEST_CAUSE = 160, 300


class Progress:
    def __init__(self, is_shown: bool) -> None:
        self._is_shown = is_shown
        self._start = time.monotonic()
        self._kept: Counter[str] = Counter()

    @contextmanager
    def track(self, total: int) -> Iterator[Callable[[Report], None]]:
        """Yield the function to call with each report. An archive is one file until it is open."""
        done, bar, opened = 0, None, set[str]()

        def advance(report: Report) -> None:
            nonlocal done, total
            if report.siblings > 1 and report.receipt.job not in opened:
                opened.add(report.receipt.job)
                total += report.siblings - 1
            done += bool(report.news)
            self._kept.update(verdict=report.kept_verdicts, artifact=report.kept_artifacts)
            if bar:
                bar.update(bar.task_ids[0], completed=done, total=total)
            if self._is_shown and report.news and (report.failed or not bar):
                width = shutil.get_terminal_size().columns if sys.stderr.isatty() else _PLAIN_WIDTH
                start = printable(f"[{done}/{total}] {report.receipt.name}: ")
                news = shortened(printable(report.news), max(width - len(start), _PLAIN_WIDTH // 4))
                _say(sys.stderr, start + news)

        with ExitStack() as stack:
            if self._is_shown and total > 1 and sys.stderr.isatty():
                from rich import console, progress

                columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
                terminal = console.Console(stderr=True)
                bar = stack.enter_context(
                    progress.Progress(*columns, console=terminal, transient=True)
                )
                bar.add_task("Sweeping", total=total)
            yield advance

    def summarise(
        self, sweep: Sweep, unchanged: int, orphans: int = 0, *, are_pruned: bool = False
    ) -> None:
        if not self._is_shown:
            return
        stored = sweep.stored
        models, gears = (Counter(stored[name].values("status")) for name in ("models", "gears"))
        verdicts = Counter(stored["gears"].values("verification"))
        lines = [
            f"Models: {models[Status.OK]} ok, {models[Status.FAILED]} failed"
            + (f" ({unchanged} of the files unchanged)" if unchanged else ""),
            f"Gears: {gears[Status.OK]} ok, {gears[Status.FAILED]} failed",
        ]
        if verdicts:
            counts = (f"{verdicts[verdict]} {verdict}" for verdict in Verdict if verdicts[verdict])
            lines.append(f"Verification: {', '.join(counts)}")
        lines += _kinds_of_gear(stored["gears"]) + _backends(sweep) + _blockers(sweep)
        if spared := [counted(count, what) for what, count in self._kept.items() if count]:
            lines.append(f"Kept {' and '.join(spared)} of gears that did not change")
        lines += _causes(sweep) if models[Status.FAILED] else []
        lines += _unproved(sweep)
        lines += _notes(stored["gears"], PASSED_OVER) + _notes(stored["models"], UNUSED_DATA)
        lines += _notes(stored["gears"], MIXES_SAMPLES)
        lines += _notes(stored["models"], ONE_CACHE_LENGTH)
        if not any(stored["gears"].values("context")):
            lines += _notes(stored["models"], NO_CACHE)
        lines += _unsafe_padding(sweep)
        if kept := sum(map(bool, stored["models"].values("last_good_path"))):
            lines.append(
                f"Kept the last good outputs of {counted(kept, 'model')}: see last_good_path"
            )
        if orphans:
            which = f"the outputs of {counted(orphans, 'model')} whose source has gone"
            lines.append(
                f"Removed {which}" if are_pruned else f"Kept {which}: --prune removes them"
            )
        ending = "Wrote" if sweep.complete else "Stopped early; run again to go on. Wrote"
        lines.append(f"{ending} {sweep.location} in {time.monotonic() - self._start:.1f} s")
        _say(sys.stdout, *lines)


def _say(stream: TextIO, *lines: str) -> None:
    """Print, unless the reader has gone, as `| head` does: the sweep must not end with it."""
    try:
        print("\n".join(map(printable, lines)), file=stream, flush=True)
    except OSError:
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), stream.fileno())


def _kinds_of_gear(gears: StoredTable) -> list[str]:
    steps = sum(bool(path and context) for path, context in gears.rows("path", "context"))
    tails = sum(map(bool, gears.values("tail_path")))
    lines = [f"Step gears: {steps}, for gearsweep.Runner(folder).generate"] * bool(steps)
    return lines + [f"Tails for the host: {tails}; see tail_path"] * bool(tails)


def _backends(sweep: Sweep) -> list[str]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    partly: Counter[str] = Counter()
    columns = "backend", "error_kind", "verification", "cpu_nodes"
    for name, kind, verdict, on_cpu in sweep.stored["backends"].rows(*columns):
        counts[name][Status.FAILED if kind and verdict != Verdict.MISMATCH else verdict] += 1
        partly[name] += bool(on_cpu)
    return [
        f"Back end {name}: {', '.join(f'{n} {outcome}' for outcome, n in found.most_common())}"
        + f"; {partly[name]} with nodes on the CPU" * bool(partly[name])
        for name, found in counts.items()
    ]


def _blockers(sweep: Sweep) -> list[str]:
    from gearsweep.results.blockers import blockers

    lines = (
        f"Not on the NPU: {each.op} in {counted(len(each.models), 'model')}, "
        f"{some(each.fates)}: {some(each.models)}"
        for each in blockers(sweep)
    )
    return _first_few(lines, "Not on the NPU: {} more operators: see blocked_nodes and cpu_nodes")


def _causes(sweep: Sweep) -> list[str]:
    from gearsweep.results.failures import failure_groups

    groups = failure_groups(sweep)
    lines = []
    for group in groups[:_MOST_CAUSES]:
        lines.append(f"  {len(group.models)} x {group.kind}: {_short(group.cause)}")
        lines.append(f"    in {some(group.models)}")
    rest = len(groups[_MOST_CAUSES:])
    lines += [f"  and {rest} more causes"] if rest else []
    where = "the `error` column of its tables"
    where = (
        f"its report.html, and {where}" if stores.stat(f"{sweep.location}/report.html") else where
    )
    return [*lines, f"  The whole messages are in the output folder: see {where}"]


def _short(message: str) -> str:
    """A message starts with what went wrong and ends with what to do, so cut out its middle."""
    line, half = printable(message), _LONGEST_CAUSE // 2
    return line if len(line) <= _LONGEST_CAUSE else f"{line[:half]} ... {line[-half:]}"


def _unproved(sweep: Sweep) -> list[str]:
    """Group the good gears that did not pass, by their reasons."""
    from gearsweep.results.failures import cause_of

    gears: Counter[tuple[str, str]] = Counter()
    models: Counter[tuple[str, str]] = Counter()
    first: dict[tuple[str, str], tuple[str, str]] = {}
    last: dict[tuple[str, str], str] = {}
    columns = ("model", "status", "verification", "verification_reason")
    for model, status, verdict, reason in sweep.stored["gears"].rows(*columns):
        if status == Status.OK and verdict != Verdict.PASSED:
            group = verdict, cause_of(reason or "", model)
            gears[group] += 1
            models[group] += last.get(group) != model
            first.setdefault(group, (model, reason))
            last[group] = model
    lines = []
    for group, count in gears.most_common():
        (model, reason), others = first[group], models[group] - 1
        where = model + (f" and {others} more" if others else "")
        lines.append(
            f"Not proved: {counted(count, 'gear')} {group[0]}, in {where}: {_short(reason or '')}"
        )
    return _first_few(lines, "Not proved: for {} more reasons")


def _notes(table: StoredTable, start: str) -> list[str]:
    """Repeat the notes that start so, one for each model."""
    noted = (
        (model, note)
        for model, notes in table.rows("model", "notes")
        for note in notes or ()
        if note.startswith(start)
    )
    lines = (
        f"Note: {model}: {_short(next(own)[1])}" for model, own in groupby(noted, itemgetter(0))
    )
    return _first_few(lines, "Note: and so in {} more models: see their notes")


def _unsafe_padding(sweep: Sweep) -> list[str]:
    from gearsweep.results.padding import by_dim, verdict_text

    lines = (
        f"Padding: {model}: {verdict_text(found)}"
        for model, padding in sweep.stored["models"].rows("model", "padding")
        for found in by_dim(padding).values()
        if found["side"] != "end"
    )
    return _first_few(lines, "Padding: and {} more dims: see the models' padding")


def _first_few(lines: Iterable[str], ending: str) -> list[str]:
    """The ending counts the lines that are left out."""
    rest = iter(lines)
    shown = list(islice(rest, _MOST_CAUSES))
    return shown + ([ending.format(count)] if (count := sum(1 for _ in rest)) else [])
