"""`gears.json`, by which a model's folder explains itself to serving code."""

import json

import xxhash

from gearsweep_workers.contract.receipts import OutputFile
from gearsweep_workers.contract.rows import GEARS_JSON, ModelResult, Status
from gearsweep_workers.files import stores

# Not the error or its cause, which depend on how a machine rounds.
_RULE_KEYS = ("dim", "input", "axis", "safe", "side", "crops")
_STEP_KEYS = ("context", "chunk", "caches")
_TAIL_KEYS = ("tail_path", "tail_inputs", "final_outputs")


def write_gears_json(folder: str, result: ModelResult) -> list[OutputFile]:
    """List the gears that are fit to be served. Return the file, if there are any."""
    gears = [
        {"gear": gear.gear, "path": gear.path, "inputs": gear.inputs, "outputs": gear.outputs}
        | {"pins": {name: json.loads(value) for name, value in gear.pins.items()}}
        | {"transposed_ports": gear.transposed_ports, "flops": gear.flops}
        | ({key: getattr(gear, key) for key in _STEP_KEYS} if gear.context else {})
        | {key: getattr(gear, key) for key in _TAIL_KEYS if gear.tail_path}
        for gear in result.gears
        if gear.path and gear.status == Status.OK
    ]
    if not gears:
        return []
    rules = None
    if (padding := result.model.padding) is not None:
        rules = [{key: getattr(each, key) for key in _RULE_KEYS} for each in padding]
    described = {"gears": gears, "merged": result.model.merged_path, "padding": rules}
    text = (json.dumps(described, default=vars) + "\n").encode()
    stores.write_bytes(f"{folder}/{GEARS_JSON}", text)
    return [OutputFile(GEARS_JSON, len(text), xxhash.xxh3_128_hexdigest(text))]
