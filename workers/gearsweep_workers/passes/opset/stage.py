"""The stage that `--opset` asks for."""

from dataclasses import replace

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.ir.graph import GE_DOMAIN
from gearsweep_workers.passes.gear import Gear
from gearsweep_workers.passes.stage import Stage, StageContext
from gearsweep_workers.specialise.specialiser import Memo


def stages(context: StageContext) -> list[Stage]:
    if (opset := context.options.opset) is None:
        return []
    # Loaded here because most sweeps keep their opsets.
    from gearsweep_workers.passes.opset.changes import DOWN, UP
    from gearsweep_workers.passes.opset.translator import Translator

    memo: Memo | None = None

    def translated(gear: Gear) -> Gear:
        nonlocal memo
        if GE_DOMAIN in gear.model.opsets:
            raise Unsupported("an opset is ONNX's, and this is a GE graph: add --emit onnx")
        own = gear.model.opsets[""]
        if own == opset:
            return gear
        check_verifiable(opset, context.options)
        model = replace(gear.model, opsets=gear.model.opsets | {"": opset})
        memo = memo or Memo.of(model)
        translator = Translator(model, memo, own, UP, DOWN)
        model = translator.translated()
        return replace(gear, model=model, notes=[*gear.notes, *translator.remarks])

    return [Stage("opset", translated)]


def check_verifiable(opset: int, options: ModelOptions) -> None:
    from gearsweep_workers.passes.opset.schemas import runtime_knows  # Loads ONNX Runtime.

    if options.verify and not runtime_knows(opset):
        raise Unsupported(
            f"ONNX Runtime cannot run opset {opset} yet, so the gear could not be verified: "
            "ask for an earlier opset, or add --no-verify"
        )
