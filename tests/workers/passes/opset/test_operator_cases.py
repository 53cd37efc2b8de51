"""ONNX's own operator cases in other opsets: right, or refused by name."""

from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from gearsweep_workers.contract.options import OPSETS
from gearsweep_workers.ops.operators import RANDOM
from gearsweep_workers.passes.opset.schemas import versions
from support.graphs import LONG, convert
from support.operator_cases import (
    AS_THE_RUNTIME,
    by_reference,
    by_runtime,
    conformance_cases,
    gives,
    plain,
)

FLOORS = {11: 1126, 17: 794, 22: 566}
"""How many cases must come out right."""


def with_constant_arguments(case):
    """Exporters write axes, sizes and scales as constants, where the cases feed them."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    feeds = dict(zip((value.name for value in model.graph.input), case.data_sets[0][0]))  # noqa: B905
    for value in list(model.graph.input)[1:]:
        if value.name in ("axes", "axis", "pads", "scales", "shape", "size", "sizes", "split"):
            array = plain(feeds.pop(value.name))
            model.graph.initializer.append(numpy_helper.from_array(array, value.name))
            model.graph.input.remove(value)
    model.ir_version = max(model.ir_version, 4)
    return model, {name: plain(value) for name, value in feeds.items()}


def outcome(case, opset, tmp_path):
    model, feeds = with_constant_arguments(case)
    converted = convert(model, tmp_path, verify=False, opset=opset)
    if converted.row.error_kind == "unsupported" and f"opset {opset}" in converted.row.error:
        return f"refused: {converted.row.error}"
    if converted.row.status != "ok":
        return f"FAULT: {converted.row.error_kind}: {converted.row.error}"
    gear, standard = converted.proto(), helper.make_opsetid("", opset)
    assert standard in gear.opset_import
    assert gear.ir_version == helper.find_min_ir_version_for([standard])
    onnx.checker.check_model(gear)
    if any(node.op_type in RANDOM for node in model.graph.node):
        return "not compared"
    outputs = [plain(value) for value in case.data_sets[0][1]]
    if case.name.startswith(AS_THE_RUNTIME):
        outputs = by_runtime(model, feeds)
    if case.name.startswith("test_dft_inverse") and opset < 17:
        # The case stores 1.9e-7 for a 0 and allows 1e-7, so the product is held to the true value.
        exact = np.fft.ifft(feeds["x"] @ np.array([1, 1j]), axis=1)
        outputs = [np.stack([exact.real, exact.imag], -1).astype(np.float32)]
    if gives(outputs, by_runtime, gear, feeds, case):
        return "right"
    if gives(outputs, by_runtime, model, feeds, case):
        return "FAULT: ONNX Runtime gets only the source right"
    if gives(outputs, by_reference, gear, feeds, case):
        return "right"
    if gives(outputs, by_reference, model, feeds, case):
        return "FAULT: the reference gets only the source right"
    return "not compared"


def changes_opset(case, opset):
    own = {entry.domain: entry.version for entry in case.model.opset_import}.get("", opset)
    if LONG or "_expanded" in case.name:
        return LONG and own != opset
    low, high = sorted((own, opset))
    return any(low < at <= high for node in case.model.graph.node for at in versions(node.op_type))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("opset", OPSETS if LONG else FLOORS)
def test_no_case_comes_out_wrong(opset, tmp_path):
    cases = [case for case in conformance_cases() if changes_opset(case, opset)]
    outcomes = {case.name: outcome(case, opset, tmp_path) for case in cases}
    counts = Counter(found.partition(":")[0] for found in outcomes.values())
    print(counts)
    assert {name: found for name, found in outcomes.items() if found.startswith("FAULT")} == {}
    assert counts["right"] >= FLOORS.get(opset, 0)
