"""The facts that `gearsweep inspect` prints about one file, ONNX or GE."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

from gearsweep_workers.contract.facts import ModelFacts
from gearsweep_workers.contract.rows import ModelRow
from gearsweep_workers.convert.measure import is_cast, port
from gearsweep_workers.files.side_files import SideFiles
from gearsweep_workers.ge import metadata, summary
from gearsweep_workers.ge.records import all_graphs
from gearsweep_workers.ge.stored_gears import read_gears
from gearsweep_workers.ir.dtypes import Shape
from gearsweep_workers.ir.graph import GE_DOMAIN, OUR_DOMAIN, Model, Node
from gearsweep_workers.ops.signatures import Contradiction, onnx_signature
from gearsweep_workers.passes.layout.conversions import list_conversions, written_bytes
from gearsweep_workers.passes.layout.network import Network
from gearsweep_workers.passes.layout.onnx_rules import ONNX
from gearsweep_workers.passes.layout.origins import Origins
from gearsweep_workers.passes.merge.onnx import merged_gears
from gearsweep_workers.request.names import dim_names
from gearsweep_workers.sources.ge_file import GeSource
from gearsweep_workers.sources.om_file import OmSource
from gearsweep_workers.sources.onnx import OnnxSource
from gearsweep_workers.sources.opening import open_source

_FROM_THE_ROW = (
    *("compression_saved_bytes", "device_memory_bytes", "device_weight_bytes"),
    *("compiler_version", "soc", "precision_mode", "notes"),
)


def inspect_model(path: Path, side_files: SideFiles) -> ModelFacts:
    source = open_source(path, side_files)
    assert isinstance(source, GeSource | OnnxSource)
    facts = _ge_facts(source) if isinstance(source, GeSource) else _onnx_facts(source)
    return cast(ModelFacts, {"format": source.format, "file_bytes": path.stat().st_size, **facts})


def _onnx_facts(source: OnnxSource) -> dict[str, Any]:
    model = source.stored_model
    nodes = list(model.graph.walk())
    # Our own functions say their formats, and have no types once they are inlined.
    origins = Origins(Network(model if OUR_DOMAIN in model.opsets else source.model, ONNX))

    def ports(names: Iterable[str]) -> list[dict[str, Any]]:
        return [asdict(port(name, model.type(name), origins.format(name))) for name in names]

    def check(node: Node) -> None:
        if signature := onnx_signature(node.op, model.opsets.get(node.domain, 1), node.domain):
            signature.check(node, lambda name: model.type(name).dtype)

    return {
        "compressed": False,
        "opsets": {domain or "ai.onnx": version for domain, version in model.opsets.items()},
        "inputs": ports(model.graph.inputs),
        "outputs": ports(model.graph.outputs),
        "dim_names": dim_names({name: model.type(name) for name in model.graph.inputs}),
        "gears": _listed(merged_gears(model)),
        "graphs": sum(1 for _ in model.graph.all_graphs()),
        **_operator_facts([model], nodes),
        "contradictions": _contradictions(nodes, check),
    }


def _ge_facts(source: GeSource) -> dict[str, Any]:
    source.describe(row := ModelRow(model=source.path.name))
    models = source.models
    ports = [summary.ports(model) for model in models]
    facts: dict[str, Any] = {"compressed": source.is_compressed}
    if isinstance(source, OmSource):
        facts |= {"container": source.kind, "submodels": source.submodel_names}
    nodes = [node for model in models for node in summary.operators(model)]
    return facts | {
        **{column: getattr(row, column) for column in _FROM_THE_ROW},
        "inputs": [asdict(each) for inputs, _ in ports for each in inputs],
        "outputs": [asdict(each) for _, outputs in ports for each in outputs],
        "shape_ranges": {k: v for model in models for k, v in summary.input_ranges(model).items()},
        "gears": _listed([gear for model in models for gear in read_gears(model)]),
        "graphs": sum(len(all_graphs(model)) for model in models),
        **_operator_facts(models, nodes),
        "formats": dict(summary.format_counts(nodes).most_common()),
        "contradictions": [text for model in models for text in _ge_contradictions(model)],
    }


def _ge_contradictions(model: Model) -> list[str]:
    return _contradictions(
        summary.operators(model),
        lambda node: metadata.check(node, lambda name: model.type(name).dtype),
    )


def _operator_facts(models: Sequence[Model], nodes: Sequence[Node]) -> dict[str, Any]:
    types = Counter(_type_name(node) for node in nodes)
    conversions = [each for model in models for each in list_conversions(model)]
    casts = [written_bytes(node, m) for m in models for node in m.graph.walk() if is_cast(node)]
    constants = {tensor for model in models for tensor in model.constants.values()}
    return {
        "ops": len(nodes),
        "op_types": dict(types.most_common()),
        "weight_bytes": sum(tensor.nbytes for tensor in constants if tensor.data),
        "conversion_bytes": sum(each.bytes for each in conversions),
        "conversions": [each._asdict() for each in conversions],
        "casts": len(casts),
        "cast_bytes": sum(casts),
    }


def _type_name(node: Node) -> str:
    return node.op if node.domain == GE_DOMAIN else node.qualified_op


def _listed(gears: Iterable[Mapping[str, Shape | None]]) -> list[dict[str, Any]]:
    return [
        {name: None if shape is None else list(shape) for name, shape in gear.items()}
        for gear in gears
    ]


def _contradictions(nodes: Iterable[Node], check: Callable[[Node], None]) -> list[str]:
    found = []
    for node in nodes:
        try:
            check(node)
        except Contradiction as error:
            found.append(f"{node}: {error}")
    return found
