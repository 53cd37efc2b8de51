"""Gives ports their types, with a Cast or a converted constant wherever two ends differ."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.ir.dtypes import Type, dtype_name
from gearsweep_workers.ir.edits import defined_names
from gearsweep_workers.ir.graph import Graph, Model, Names, Node
from gearsweep_workers.ops.ports import Slot, input_slots, output_slots
from gearsweep_workers.passes.precision.dialect import Dialect


def retyped(model: Model, dialect: Dialect, dtypes: Mapping[Slot, int]) -> Model:
    """Return a model whose listed ports have other types. A value's writer keeps its name."""
    return _Rewriter(model, dialect, dtypes).model() if dtypes else model


class _Rewriter:
    def __init__(self, source: Model, dialect: Dialect, dtypes: Mapping[Slot, int]) -> None:
        self._source, self._dialect, self._dtypes = source, dialect, dtypes
        self._types, self._constants = dict(source.types), dict(source.constants)
        labels = (node.name for node in source.graph.walk())
        self._fresh = Names([*source.types, *defined_names(source.graph), *labels]).fresh
        self._names: dict[tuple[str, int], str] = {}
        self._origins: dict[str, str] = {}
        self._reads: dict[Node | Graph, list[tuple[str, int]]] = {}
        self._wanted: defaultdict[str, dict[int, None]] = defaultdict(dict)
        for graph in source.graph.all_graphs():
            for node in graph.nodes:
                self._note_reads(node, input_slots(node))
            self._note_reads(graph, output_slots(graph))
        results = output_slots(source.graph) if dialect.keeps_output_names else ()
        self._results = {slot.value: self._dtype(slot) for slot in results}

    def model(self) -> Model:
        for name, tensor in self._source.constants.items():
            if wanted := self._wanted.get(name):
                own = tensor.dtype if tensor.dtype in wanted else next(iter(wanted))
                for dtype, copy in self._name_forms(name, own, wanted).items():
                    self._constants[copy] = tensor.astype(dtype)
        graph = self._graph(self._source.graph)
        model = replace(self._source, graph=graph, types=self._types, constants=self._constants)
        return self._dialect.completed(model, self._origins)

    def _dtype(self, slot: Slot) -> int:
        return self._dtypes.get(slot) or self._source.type(slot.value).dtype

    def _note_reads(self, reader: Node | Graph, ports: Sequence[Slot]) -> None:
        self._reads[reader] = reads = [(slot.value, self._dtype(slot)) for slot in ports]
        for value, dtype in reads:
            self._wanted[value][dtype] = None

    def _name_forms(self, value: str, written: int, wanted: Collection[int]) -> dict[int, str]:
        """Name a value in each type that it takes, with the one that it is written in first."""
        forms, known = {}, self._source.type(value)
        for dtype in dict.fromkeys((written, *wanted)):
            name = value
            if dtype != self._results.get(value, written):
                name = self._fresh(f"{value}_{dtype_name(dtype)}")
                self._origins[name] = value
            forms[dtype] = self._names[value, dtype] = name
            self._types[name] = Type(dtype, known.shape)
        return forms

    def _written(self, ports: Sequence[Slot], casts: list[Node]) -> tuple[str, ...]:
        names = []
        for slot in ports:
            value, dtype = slot.value, self._dtype(slot)
            wanted = self._wanted.get(value, {})
            if dtype == self._source.type(value).dtype and wanted.keys() <= {dtype}:
                names.append(value)
                continue
            (_, own), *others = self._name_forms(value, dtype, wanted).items()
            names.append(own)
            for other, copy in others:
                label = self._fresh(f"{value}_to_{dtype_name(other)}")
                casts.append(self._dialect.cast(label, own, copy, other))
        return tuple(names)

    def _read(self, reader: Node | Graph) -> tuple[str, ...]:
        return tuple([self._names.get(read, read[0]) for read in self._reads[reader]])

    def _graph(self, graph: Graph) -> Graph:
        nodes: list[Node] = []
        for name, new in zip(graph.inputs, self._written(input_slots(graph), nodes), strict=True):
            if name != new:
                raise Unsupported(f"{name!r} is an input and an output, so give both one type")
        for node in graph.nodes:
            casts: list[Node] = []
            graphs = {slot: self._graph(body) for slot, body in node.graphs.items()}
            inputs, outputs = (
                self._read(node),
                self._written(output_slots(node), casts),
            )
            nodes += [node.replace(inputs, outputs, graphs=graphs), *casts]
        return replace(graph, nodes=nodes, outputs=self._read(graph))
