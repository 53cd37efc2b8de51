"""Failures grouped by cause, so that one fault in 280 models reads as one line."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from gearsweep.common.display import some
from gearsweep.results.tables import Sweep, in_parts
from gearsweep_workers.contract.rows import Status

_LONGEST_CAUSE = 400
_MOST_DIMS_ADVISED = 20
_ADVISED_DIM = re.compile(r"--dim ([^=]+)=SIZE")

# Tried in order at each place. What tells causes apart is kept: operators and element types.
_PARTICULARS = re.compile(
    r"""
      (?P<kept>\b(?:operator|op|op_?type|type|domain|attribute|stage)[ :]+['\[][\w.:]+['\]])
    | (?P<value>(?<=--dim\ )[^=]+=\w+)
    | (?P<name>(?<!\w)'[^'\n]*'(?!\w) | "[^"\n]*")
    | (?P<shape>(?:(?<![^\s(;])[^\s(;\[]+:)? \[[^\[\]]*\])
    | (?P<path>(?<![\w/.~:-]) [\w.~:-]*(?:/+[\w.~:-]*[\w~-])+)
    | (?P<number>(?<![^\W_]) -?(?:0x[0-9a-f]+|\d+(?:[.,]\d+)*(?:e[-+]?\d+)?) (?![^\W_]))
    """,
    re.VERBOSE,
)
_BLANKS = {"name": "'…'", "shape": "[…]", "value": "…", "path": "…", "number": "N"}
_LISTS = re.compile(r"('…' \[…\]|'…'|\b\w+\[…\]|\[…\]|--dim …|\bN\b)(?:[,;]? ?(?:and )?\1)+")


@dataclass
class FailureGroup:
    kind: str
    cause: str
    """What holds for all: their reason, their one message, or theirs without names and numbers."""
    example: str
    """The whole message of the first of `models`."""
    reproduce: str | None
    models: list[str] = field(default_factory=list)
    ops: list[str] = field(default_factory=list)
    """The operators to blame, where the reason does not name them."""
    gears: int = 0
    known: int = 0
    """How many of the models the config lists as known failures."""


@dataclass
class _Wording:
    """What the messages of a group have to say together."""

    is_alike: bool = True
    advised: dict[str, None] = field(default_factory=dict)
    """The dims to which they ask for sizes to be given, in order."""
    taken: set[str] = field(default_factory=set)
    """The dims that a model has, and is not asked about."""

    def add(self, message: str, dims: list[str], example: str | None) -> None:
        needed = _ADVISED_DIM.findall(message)
        self.is_alike &= message == (example or "")
        self.advised |= dict.fromkeys(needed)
        self.taken |= set(dims).difference(needed)

    def of(self, group: FailureGroup) -> str:
        """Name the dims that all the models need.

        A model passes over a name that it lacks, but not one that it has for another purpose.
        """
        if self.is_alike:
            return group.example or ""
        advice = " ".join(f"--dim {name}=SIZE" for name in self.advised)
        if len(self.advised) > _MOST_DIMS_ADVISED or not self.taken.isdisjoint(self.advised):
            advice = "sizes for each model's own dims, as `gearsweep init` does"
        return group.cause.replace("--dim …", advice)


def failure_groups(sweep: Sweep) -> list[FailureGroup]:
    """Return the causes, the commonest first. A model is in a group for each of its causes."""
    groups: dict[tuple[str, ...], FailureGroup] = {}
    wordings: dict[tuple[str, ...], _Wording] = defaultdict(_Wording)
    for model, known, dims, is_gear, kind, stage, op, reason, error, reproduce in _failures(sweep):
        # One overflow is like another, at whichever operator. Other reasons have it in their text.
        key: tuple[str, ...] = kind, stage, (cause := reason or cause_of(error or "", model))
        group = groups.setdefault(key, FailureGroup(kind, cause, error, reproduce))
        if not reason:
            wordings[key].add(error or "", dims or [], group.example)
        group.ops += [op] if op and op not in group.ops else []
        group.gears += is_gear
        if group.models[-1:] != [model]:
            group.models.append(model)
            group.known += known
    for key, wording in wordings.items():
        groups[key].cause = wording.of(groups[key])
    for group in filter(lambda group: group.ops, groups.values()):
        group.cause = group.cause.replace(":", f" at {some(group.ops)}:", 1)
    return sorted(groups.values(), key=lambda group: -len(group.models))


def _failures(sweep: Sweep) -> Iterator[tuple[Any, ...]]:
    """Yield each failed gear, and each failed model that has none."""
    failure = ("error_kind", "error_stage", "error_op", "error_reason", "error", "reproduce")
    statuses = sweep.stored["models"].rows("model", "status")
    for part in in_parts(sweep, (model for model, status in statuses if status == Status.FAILED)):
        failed_gears = defaultdict(list)
        for status, model, *rest in part.stored["gears"].rows("status", "model", *failure):
            if status == Status.FAILED:
                failed_gears[model].append(rest)
        columns = ("model", "known_failure", "dim_names", *failure)
        for model, known, dims, *rest in part.stored["models"].rows(*columns):
            for each in failed_gears.get(model, [rest]):
                yield model, known, dims, model in failed_gears, *each


def cause_of(error: str, model: str) -> str:
    """Return a message's first line without what is particular to one model."""
    line = error.partition("\n")[0][: 10 * _LONGEST_CAUSE]
    return _generalised(line.replace(model.rpartition("/")[2], "model"))


@lru_cache(maxsize=4096)
def _generalised(line: str) -> str:
    line = _PARTICULARS.sub(lambda found: _BLANKS.get(found.lastgroup or "", found[0]), line)
    return _LISTS.sub(r"\1", line)[:_LONGEST_CAUSE]
