"""How many faults, put into gears on purpose, verification catches."""

import operator
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from gearsweep_workers.contract.errors import Mismatch
from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.contract.rows import GearRow, Verdict
from gearsweep_workers.convert.stages import gear_stages
from gearsweep_workers.files.side_files import SideFiles
from gearsweep_workers.ir.dtypes import FLOATS, DType
from gearsweep_workers.ir.edits import recast
from gearsweep_workers.ir.graph import Model, Node
from gearsweep_workers.ir.tensors import Array, Tensor
from gearsweep_workers.ops.operators import family
from gearsweep_workers.passes.stage import StageContext
from gearsweep_workers.runtimes.compare import compare, flattened
from gearsweep_workers.sources.opening import open_source
from gearsweep_workers.sources.source import GearFactory
from gearsweep_workers.verify.feeds import Feeds
from gearsweep_workers.verify.graph_file import GraphFile
from gearsweep_workers.verify.runners import in_gear_ports
from gearsweep_workers.verify.stage import VerifyStage

_COMMUTES = family("Add And Equal Max Mean Min Mul Or Sum Xor")
_SMALLEST_WEIGHT = 40
_INPUT_SETS = 3
_MADE = "mutation"

Mutant = Callable[[], Model]


class Outcome(NamedTuple):
    kind: str
    node: str
    result: str
    """`caught`; `missed`; `harmless`, if no bit of any result changes; or `broken`, if it fails."""


def _with_nodes(model: Model, old: Node, *new: Node, **constants: Tensor) -> Model:
    nodes = [each for node in model.graph.nodes for each in (new if node is old else (node,))]
    return replace(
        model,
        graph=replace(model.graph, nodes=nodes),
        constants=model.constants | constants,
        types=model.types | {name: tensor.type for name, tensor in constants.items()},
    )


def _followed_by(
    model: Model, node: Node, op: str, attrs: dict[str, object], *more: Tensor
) -> Model:
    constants = {f"{_MADE}_{number}": tensor for number, tensor in enumerate(more)}
    first = node.replace(outputs=(_MADE, *node.outputs[1:]))
    second = Node(op, (_MADE, *constants), node.outputs[:1], attrs)
    return _with_nodes(model, node, first, second, **constants)


def _scaled(weight: Array) -> Array:
    if weight.dtype.kind == "f":
        return weight * 1.03
    limits = np.iinfo(weight.dtype)
    return np.clip(np.rint(weight * 1.03), limits.min, limits.max)


def _partly_reversed(weight: Array) -> Array:
    flat, count = weight.flatten(), weight.size // 20
    flat[:count] = flat[:count][::-1]
    return flat.reshape(weight.shape)


def _weight(change: Callable[[Array], Array], model: Model, node: Node) -> Mutant | None:
    for name in node.inputs:
        tensor = model.constants.get(name)
        is_weight = tensor and tensor.dtype in {*FLOATS, DType.INT8, DType.UINT8}
        if tensor and is_weight and tensor.size >= _SMALLEST_WEIGHT:
            changed = {name: tensor.derived(change, tensor.shape, change)}
            return partial(_with_nodes, model, node, node, **changed)
    return None


def _wrong_axis(model: Model, node: Node) -> Mutant | None:
    """Take a Softmax along another axis, or exchange two axes of one length."""
    shape = model.type(node.outputs[0]).shape or ()
    if node.op == "Softmax" and len(shape) > 1:
        axis = (node.attrs.get("axis", -1) - 1) % len(shape)
        return partial(_with_nodes, model, node, node.replace(attrs={"axis": axis}))
    for a, b in combinations(range(len(shape)), 2):
        if shape[a] == shape[b] and shape[a] not in (None, 1):
            perm = tuple({a: b, b: a}.get(axis, axis) for axis in range(len(shape)))
            return partial(_followed_by, model, node, "Transpose", {"perm": perm})
    return None


def _dropped_node(model: Model, node: Node) -> Mutant | None:
    made = model.type(node.outputs[0])
    fits = len(node.outputs) == 1 and made.is_static and made == model.type(node.input(0))
    if fits and node.op not in ("Identity", "Reshape", "Expand"):
        return partial(_with_nodes, model, node, recast(node, "Identity", node.inputs[:1]))
    return None


def _swapped_inputs(model: Model, node: Node) -> Mutant | None:
    for a, b in combinations(node.inputs if node.op not in _COMMUTES else (), 2):
        first, second = model.type(a), model.type(b)
        fits = first == second or node.op in ("Sub", "Div")
        if a != b and fits and first.dtype in FLOATS:
            inputs = tuple({a: b, b: a}.get(name, name) for name in node.inputs)
            return partial(_with_nodes, model, node, node.replace(inputs))
    return None


def _mixed_samples(model: Model, node: Node) -> Mutant | None:
    """Give the first sample's place the second's values."""
    batch = (model.type(model.graph.inputs[0]).shape or (1,))[0]
    made = model.type(node.outputs[0])
    if isinstance(batch, int) and batch > 1 and (made.shape or ())[:1] == (batch,):
        rows = Tensor.of([1, *range(1, batch)], DType.INT64)
        return partial(_followed_by, model, node, "Gather", {}, rows)
    return None


KINDS: dict[str, Callable[[Model, Node], Mutant | None]] = {
    "a weight scaled by 3%": partial(_weight, _scaled),
    "a twentieth of a weight reversed": partial(_weight, _partly_reversed),
    "a wrong axis": _wrong_axis,
    "a dropped node": _dropped_node,
    "swapped inputs": _swapped_inputs,
    "mixed samples": _mixed_samples,
}


def mutants(model: Model) -> Iterator[tuple[str, Node, Model]]:
    """Yield each kind of fault at the first, the middle and the last node that can take it."""
    for kind, mutation in KINDS.items():
        able = [(node, make) for node in model.graph.nodes if (make := mutation(model, node))]
        for at in sorted({0, len(able) // 2, len(able) - 1}) if able else ():
            node, make = able[at]
            yield kind, node, make()


def mutate(path: Path, options: ModelOptions, scratch: Path) -> Iterator[Outcome]:
    """Put each fault in a model's first gear, and verify it as a sweep would."""
    source = open_source(path, SideFiles(path.parent))
    factory = source.prepare(options)
    assert isinstance(factory, GearFactory)
    verify = VerifyStage(source, factory, options, scratch / "verify", 1, ())
    gear = factory.asked()[0]
    context = StageContext(options, scratch, operator.call, verify.inputs_and_source)
    for stage in gear_stages(factory, context):
        gear = stage.applied(gear)
    writer = source.writer(scratch, options)

    def verdict(model: Model, file: Path) -> GearRow:
        row = GearRow(model=path.name, gear=0)
        with suppress(Mismatch):
            mutant = replace(gear, model=model)
            verify.check_gear(file, mutant, row, lambda: [("mutation", mutant)])
        return row

    sound = writer.write(gear.model, "sound")
    if (row := verdict(gear.model, sound)).verification != Verdict.PASSED:
        raise ValueError(f"{path.name} is {row.verification} as it is: {row.verification_reason}")
    for kind, node, model in mutants(gear.model):
        file = writer.write(model, "mutant")
        row = verdict(model, file)
        if row.verification == Verdict.MISMATCH:
            result = "caught" if "to differ" in str(row.verification_reason) else "broken"
        else:
            sets = verify.inputs_and_source(gear, _INPUT_SETS).sets
            inputs = [in_gear_ports(each, gear) for each in sets]
            result = "missed" if _differ(sound, file, model, inputs) else "harmless"
        yield Outcome(kind, repr(node), result)


def _differ(sound: Path, mutant: Path, model: Model, inputs: list[Feeds]) -> bool:
    files, seeds = [GraphFile(path, 1) for path in (sound, mutant)], dict[str, int]()
    for file in files:
        file.seed(seeds)
    for feeds in inputs:
        want, got = (flattened(file.run(model.graph.outputs, feeds)) for file in files)
        if compare(want, got, 0).fault:
            return True
    return False


def count(models: dict[Path, ModelOptions], scratch: str | None) -> bool:
    """Print what became of each kind of fault, and say whether none was missed."""
    counts: Counter[tuple[str, str]] = Counter()
    for path, options in models.items():
        with TemporaryDirectory(dir=scratch) as folder:
            outcomes = list(mutate(path, options, Path(folder)))
        counts.update((each.kind, each.result) for each in outcomes)
        others = [
            f"{each.result}: {each.kind} at {each.node}"
            for each in outcomes
            if each.result != "caught"
        ]
        print("; ".join([f"{path.name}: {len(outcomes)} faults", *others]), flush=True)
    results = ("caught", "broken", "harmless", "missed")
    print("\n| Fault |", " | ".join(results), "|\n|" + " --- |" * (1 + len(results)))
    for kind in KINDS:
        print("|", " | ".join([kind, *(str(counts[kind, each]) for each in results)]), "|")
    return not any(counts[kind, "missed"] for kind in KINDS)
