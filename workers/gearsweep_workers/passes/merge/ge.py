"""GE's own multi-batch graph: a shape input, a MapIndex, and a Case with a branch for each gear."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.ge.descriptors import Descriptor
from gearsweep_workers.ge.records import GraphRecord, OpRecord, data_op, graph_record, op_record
from gearsweep_workers.ge.stored_gears import SHAPE_INPUT
from gearsweep_workers.ge_lowering.edits import changed, new_op
from gearsweep_workers.ir.dtypes import DType, Type
from gearsweep_workers.ir.graph import GE_DOMAIN, Graph, Model, Node
from gearsweep_workers.passes.merge.ge_branches import (
    INSERTED,
    OPEN_DIMS,
    CaseBranch,
    CaseBuilder,
    gear_stamps,
    listed,
)
from gearsweep_workers.passes.merge.ge_dataset import Dataset
from gearsweep_workers.request.plan import GearPlan

_STEM = "ascend_mbatch_shape"
_CASE = f"{_STEM}_case"
_DIMS_NODE = "ascend_mbatch_get_dynamic_dims_node"


def multi_batch(gears: Sequence[Model], plan: GearPlan, dataset: Dataset | None) -> Model:
    return gears[0] if len(gears) == 1 else _Merger(gears, plan, dataset).merged()


def _largest(types: Sequence[Type]) -> Type:
    return max(types, key=lambda each: each.nbytes)


class _Merger(CaseBuilder):
    def __init__(self, gears: Sequence[Model], plan: GearPlan, dataset: Dataset | None) -> None:
        super().__init__(gears[0])
        self._gears = gears
        self._plan = plan
        self._dataset = dataset
        self._graph = gears[0].graph
        self._record = graph_record(self._graph)
        for name in self._graph.inputs:
            types = [gear.type(name) for gear in gears]
            if not all(t.is_static and len(t.dims) == len(types[0].dims) for t in types):
                raise Unsupported(
                    f"--merge needs input {name!r} static and of one rank in all gears"
                )
            self.types[name] = Type(types[0].dtype, plan.largest[name])

    def merged(self) -> Model:
        graph, plan, dataset = self._graph, self._plan, self._dataset
        branches = [
            CaseBranch(gear, gear.graph, values, f"Batch_{at}", f"_ascend_mbatch_batch_{at}")
            for at, (gear, values) in enumerate(zip(self._gears, plan.values, strict=True))
        ]
        fed = [name for name in graph.inputs if not (dataset and name in dataset.inputs)]
        data = {name: self._root_data(index, name) for index, name in enumerate(fed)}
        nodes = self._dataset_nodes(dataset) if dataset else []
        if not dataset:
            shape_input = self._shape_input(data)
            data[shape_input.outputs[0]] = shape_input
        key = nodes[-1].outputs[0] if dataset else shape_input.outputs[0]
        selector = self.selector(_STEM, key, branches)

        computed = [at for at, name in enumerate(graph.outputs) if name not in graph.inputs]
        attrs = {
            "user_designate_shape_order": tuple(plan.listed),
            "mbatch_dynamic_type": plan.dynamic_type,
        }
        in_node_order = {
            name: {OPEN_DIMS: self._pattern(name)} if name in plan.axes else {}
            for name in sorted(graph.inputs, key=self._position)
        }
        case = self.case(
            _CASE, selector.outputs[0], branches, in_node_order, computed, _largest, attrs
        )
        from_case = dict(zip(computed, case.outputs, strict=True))
        outputs = tuple(from_case.get(at, name) for at, name in enumerate(graph.outputs))
        outputs += (key,) if dataset else ()

        shared = {n: self._record.sources[n] for n in case.inputs if n in self._record.sources}
        sources = {n: changed(node, controls=(), position=None) for n, node in shared.items()}
        for name in dataset.inputs if dataset else ():
            sources.pop(name, None)
        stamped = {**self._record.attrs, "_enable_dynamic_batch": True}
        record = GraphRecord(sources | data, self._sink(outputs, computed), stamped)
        root = Graph([*nodes, selector, case], tuple(data), outputs, graph.name, record)
        return replace(self._gears[0], graph=root, types=self.types, constants=self.constants)

    def _position(self, name: str) -> int:
        source = self._record.sources.get(name)
        return (op_record(source).position or 0) if source else 0

    def _pattern(self, name: str) -> tuple[int, ...]:
        axes = self._plan.axes.get(name, ())
        return tuple(-1 if at in axes else size for at, size in enumerate(self.types[name].dims))

    def _root_data(self, index: int, name: str) -> Node:
        data = self._record.sources.get(name) or data_op(
            name, name, Descriptor.of(self.types[name]), {}
        )
        attrs: dict[str, Any] = {"index": index}
        if name in self._plan.axes:
            attrs["_dynamic_batch_unknown_dim_index"] = tuple(self._plan.axes[name])
            attrs |= self._source_marks(data)
        return changed(data, attrs=attrs, controls=(), position=None)

    def _source_marks(self, source: Node) -> dict[str, Any]:
        """An operator has one set of marks, so those of a GetNext tell of its last open tensor."""
        opened = [at for at, name in enumerate(source.outputs) if name in self._plan.axes]
        if not opened:
            return {}
        return {
            OPEN_DIMS: self._pattern(source.outputs[opened[-1]]),
            "mbatch-switch-name": _CASE,
            **gear_stamps(source, self._gears, opened[-1]),
        }

    def _key_type(self) -> Type:
        return Type(DType.INT32, (len(self._plan.values[0]),))

    def _shape_input(self, data: dict[str, Node]) -> Node:
        dynamic = {at: node for at, (n, node) in enumerate(data.items()) if n in self._plan.axes}
        attrs = {
            "index": len(data),
            "_is_multi_batch_shape_data": True,
            "_host_tensor": True,
            "_ge_attr_lowering_func": "multi_batch_shape_data",
            "_dynamic_batch_unknown_data_index": tuple(dynamic),
            **INSERTED,
        }
        value = self.value(SHAPE_INPUT, self._key_type())
        node = data_op(SHAPE_INPUT, value, Descriptor.of(self._key_type()), attrs)
        return changed(node, controls=tuple(each.name for each in dynamic.values()))

    def _dataset_nodes(self, dataset: Dataset) -> list[Node]:
        """GetNext stays in the root, and the shapes that it gives take the shape input's place."""
        ranks = [len(self.types[name].dims) for name in dataset.inputs]
        ports = op_record(dataset.node).outputs[len(ranks) :]
        shapes = [
            self.value(f"{name}_shape", Type(port.type.dtype, (rank,)))
            for name, port, rank in zip(dataset.inputs, ports, ranks, strict=True)
        ]
        get_next = dataset.node.replace(outputs=(*dataset.inputs, *shapes))
        get_next = changed(get_next, attrs=self._source_marks(get_next), position=None)
        patterns = map(self._pattern, dataset.inputs)
        attrs = {"N": len(shapes), "shape_info": tuple(n for p in patterns for n in (len(p), *p))}
        key = self.value(f"{_DIMS_NODE}:0", self._key_type())
        return [get_next, new_op("GetDynamicDims", _DIMS_NODE, shapes, (key,), attrs | INSERTED)]

    def _sink(self, outputs: tuple[str, ...], computed: Sequence[int]) -> Node:
        old = self._record.sink
        attrs: dict[str, Any] = {"_dynamic_output_dims": tuple(self._output_stamps(computed))}
        attrs = {**attrs, "getnext_sink_dynamic": True} if self._dataset else attrs
        name = old.name if old else "Node_Output"
        record = OpRecord(controls=(_CASE,))
        return Node("NetOutput", outputs, (), attrs, name, GE_DOMAIN, origin=record)

    def _output_stamps(self, computed: Sequence[int]) -> Iterator[str]:
        """An output that bypasses the Case is listed once, as of gear -1."""
        for number, position in enumerate(computed):
            for at, gear in enumerate(self._gears):
                yield listed((at, number, *(gear.type(gear.graph.outputs[position]).shape or ())))
        for position, name in enumerate(self._graph.outputs):
            if position not in computed and not self._dataset:
                yield listed((-1, position, *self.types[name].dims))
