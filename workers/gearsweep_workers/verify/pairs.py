"""A gear and its tail as one model, which can be held to the source like any gear."""

from dataclasses import replace
from pathlib import Path

from gearsweep_workers.contract.errors import BadInput, Mismatch
from gearsweep_workers.files.side_files import SideFiles
from gearsweep_workers.ir.edits import defined_names, renamed
from gearsweep_workers.ir.graph import Model, Names, Node
from gearsweep_workers.onnx.parse import TensorReader, parse_file
from gearsweep_workers.onnx.read import read_model
from gearsweep_workers.passes.cut.ports import ending_at
from gearsweep_workers.passes.gear import Gear, Tail


def with_tail_file(gear: Gear, tail: Tail, path: Path) -> Model:
    """Put a tail's file behind the gear as it was cut.

    What later stages made of the gear is judged at the cut, since a tail that picks boxes would
    turn the least rounding into other results.
    """
    whole, cut = tail.whole.model, gear.model.graph.outputs
    head = ending_at(whole, cut)
    try:
        read = read_model(parse_file(path), TensorReader(path, SideFiles(path.parent)))
    except BadInput as error:
        raise Mismatch(f"the tail's file is wrong: {error}") from None
    taken = {*defined_names(head.graph), *whole.graph.inputs, *whole.constants}
    own = [*defined_names(read.graph), *read.constants]
    names, nodes = Names([*taken, *own]), list(head.graph.nodes)
    ports = {*read.graph.inputs, *read.graph.outputs}
    new = {name: names.fresh(name) for name in own if name in taken and name not in ports}
    for name in read.graph.inputs:
        given = gear.model.type(name) if name in cut else whole.type(name)
        if name not in (*cut, *whole.graph.inputs) or read.type(name) != given:
            raise Mismatch(f"the tail takes {name!r} as {read.type(name)}, which it is not given")
        if name in cut and (perm := gear.port_perms.get(name)):
            new[name] = names.fresh(name)
            nodes.append(Node("Transpose", (name,), (new[name],), {"perm": perm}))
    for name in whole.graph.outputs:
        if name not in (*cut, *read.graph.outputs):
            raise Mismatch(f"output {name!r} is missing")
    graph = replace(whole.graph, nodes=nodes + renamed(read.graph, new, "").nodes)
    constants = {new.get(name, name): tensor for name, tensor in read.constants.items()}
    types = {new.get(name, name): each for name, each in read.types.items() if name not in ports}
    return replace(
        whole, graph=graph, constants=whole.constants | constants, types=whole.types | types
    )
