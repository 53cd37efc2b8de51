"""What an NPU's compiler takes. It is data: a TOML file, which may extend a built-in one."""

import tomllib
from collections.abc import Collection, Container, Iterator
from difflib import get_close_matches
from enum import StrEnum
from functools import lru_cache
from importlib import resources
from typing import Annotated, Any

import msgspec
from onnx import defs

from gearsweep_workers.contract.options import OPSETS
from gearsweep_workers.ir.dtypes import DType, dtype_name
from gearsweep_workers.ir.graph import Model, Node
from gearsweep_workers.ops.operators import QUANTISERS, is_random
from gearsweep_workers.passes.target.forms import FORMS, values_of

BUILT_IN = ("qnn", "rknn", "ascend")
_Rank = Annotated[int, msgspec.Meta(ge=0)]


class Fate(StrEnum):
    REFUSED = "refused"
    CPU = "cpu"
    WRONG = "wrong"
    FINE = "fine"


class Rule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The fate of the nodes that meet every condition which is given."""

    fate: Fate
    reason: str = ""
    operators: frozenset[str] = frozenset()
    other_than: frozenset[str] = frozenset()
    types: frozenset[str] = frozenset()
    """Of its first input."""
    rank_over: _Rank | None = None
    kernel_over: _Rank | None = None
    attributes: dict[str, int | str] = {}
    forms: tuple[str, ...] = ()

    def covers(self, node: Node, model: Model) -> bool:
        op = node.qualified_op
        if op in self.other_than or (self.operators and op not in self.operators):
            return False
        kernel = node.attrs.get("kernel_shape") or [0]
        return (
            (not self.types or dtype_name(model.type(node.input(0)).dtype) in self.types)
            and (self.rank_over is None or rank_of(node, model) > self.rank_over)
            and (self.kernel_over is None or max(kernel) > self.kernel_over)
            and all(node.attrs.get(name) == value for name, value in self.attributes.items())
            and all(FORMS[form](node, model) for form in self.forms)
        )


_FINE = Rule(Fate.FINE)


class Npu(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    opset: Annotated[int, msgspec.Meta(ge=OPSETS[0], le=OPSETS[-1])] | None = None
    """The latest that it reads."""
    rank: Annotated[int, msgspec.Meta(ge=4)] | None = None
    """The highest that it computes in."""
    types: frozenset[str] = frozenset()
    """Those that it takes. With none listed, it takes all."""
    embedded_weights: bool = False
    float16: bool = False
    """It computes in float16, whatever floats the graph names."""
    measured: bool = True
    rules: tuple[Rule, ...] = ()

    def rule_for(self, node: Node, model: Model) -> Rule:
        """Say what will become of a node, and why. The first rule that covers it decides."""
        for name in values_of(node) if self.types else ():
            if (dtype := model.type(name).dtype) and dtype_name(dtype) not in self.types:
                return Rule(Fate.REFUSED, f"it has no {dtype_name(dtype)}")
        if rule := next((rule for rule in self.rules if rule.covers(node, model)), None):
            return rule
        if self.rank and rank_of(node, model) > self.rank:
            return Rule(Fate.CPU, f"its rank is over {self.rank}")
        return _FINE

    def blocked(self, model: Model) -> Iterator[tuple[Node, Rule]]:
        """Yield the nodes that the NPU will not run rightly, each with its rule."""
        folded: set[str] = set()
        for node in model.graph.walk():
            if is_folded(node, model.constants, folded):
                folded.update(node.outputs)
            elif (rule := self.rule_for(node, model)).fate is not Fate.FINE:
                yield node, rule


def is_folded(node: Node, constants: Container[str], folded: Container[str]) -> bool:
    """Say whether a compiler works a node out ahead. It keeps a weight's quantisers."""
    if node.domain or node.graphs or node.op in QUANTISERS or is_random(node):
        return False
    return all(name in constants or name in folded for name in node.inputs if name)


def rank_of(node: Node, model: Model) -> int:
    return max((len(model.type(name).shape or ()) for name in values_of(node)), default=0)


@lru_cache(maxsize=32)
def load_npu(target: str) -> Npu:
    """Return a built-in target by its name, or the one that a file's text describes."""
    try:
        npu = msgspec.convert(_keys(target), Npu)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"the target is not valid TOML: {error}") from None
    except msgspec.ValidationError as error:
        raise ValueError(f"the target has a fault: {error}") from None
    dtypes = [dtype_name(dtype) for dtype in DType]
    standard = {schema.name for schema in defs.get_all_schemas() if not schema.domain}
    _check("type", npu.types, dtypes)
    for rule in npu.rules:
        _check("type", rule.types, dtypes)
        _check("form", rule.forms, FORMS)
        named = [op for op in rule.operators | rule.other_than if "." not in op]
        _check("operator", named, standard | {"SimplifiedLayerNormalization"})
    return npu


def _keys(target: str) -> dict[str, Any]:
    """A file's keys replace those of the target that it extends, and its rules come first."""
    if "=" not in target and "\n" not in target:
        _check("name", [target], BUILT_IN)
        target = (resources.files(__package__) / "npus" / f"{target}.toml").read_text("utf-8")
    keys = tomllib.loads(target.removeprefix("\ufeff"))
    if "extends" not in keys:
        return keys
    _check("name", [name := str(keys.pop("extends"))], BUILT_IN)
    base, rules = _keys(name), msgspec.convert(keys.get("rules", []), list)
    return base | keys | {"rules": rules + base["rules"]}


def _check(kind: str, names: Collection[str], known: Collection[str]) -> None:
    for name in sorted({*names} - {*known}):
        close = get_close_matches(name, known, 1)
        hint = f"did you mean {close[0]}?" if close else f"use {', '.join(sorted(known))}"
        raise ValueError(f"the target has an unknown {kind} {name!r}: {hint}")
