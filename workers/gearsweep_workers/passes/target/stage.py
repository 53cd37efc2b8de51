"""The stages that `--target` asks for: one that rewrites a gear, and one that says what is left."""

from dataclasses import replace

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.contract.options import OPSETS, ModelOptions
from gearsweep_workers.contract.rows import BlockedNode
from gearsweep_workers.ir.graph import GE_DOMAIN
from gearsweep_workers.passes.gear import Gear
from gearsweep_workers.passes.stage import Stage, StageContext
from gearsweep_workers.passes.target.npu import load_npu
from gearsweep_workers.specialise.specialiser import Memo


def check_target(options: ModelOptions) -> None:
    latest = load_npu(options.target).opset if options.target is not None else None
    if latest and options.opset and options.opset > latest:
        raise ValueError(
            f"the target reads opsets up to {latest}, not {options.opset}: drop --opset"
        )


def stages(context: StageContext) -> list[Stage]:
    if context.options.target is None:
        return []
    # Loaded here because most sweeps have no target.
    from gearsweep_workers.passes.opset.stage import check_verifiable
    from gearsweep_workers.passes.target.rewriter import Rewriter
    from gearsweep_workers.passes.target.rewrites import rewrites_for

    npu, memos = load_npu(context.options.target), dict[int, Memo]()

    def rewritten(gear: Gear, opset: int) -> Gear:
        model = replace(gear.model, opsets=gear.model.opsets | {"": opset})
        memo = memos.setdefault(opset, Memo.of(model))
        rewriter = Rewriter(model, memo, gear.model.opsets[""], npu, rewrites_for)
        model = rewriter.translated()
        return replace(gear, model=model, notes=[*gear.notes, *rewriter.remarks])

    def suited(gear: Gear) -> Gear:
        if GE_DOMAIN in gear.model.opsets:
            raise Unsupported("a target takes ONNX, and this is a GE graph: add --emit onnx")
        if any(npu.blocked(gear.model)):
            gear = rewritten(gear, max(gear.model.opsets[""], OPSETS[0]))
        # Another opset has other forms, so the change is made here, where those are rewritten too.
        own = gear.model.opsets[""]
        if (opset := context.options.opset or min(own, npu.opset or own)) != own:
            check_verifiable(opset, context.options)
            gear = rewritten(gear, opset)
        return gear

    return [Stage("target", suited)]


def last_stages(context: StageContext) -> list[Stage]:
    if context.options.target is None:
        return []
    npu = load_npu(context.options.target)

    def listed(gear: Gear) -> Gear:
        blocked = [
            BlockedNode(
                node.name or next(filter(None, node.outputs), ""),
                node.qualified_op,
                rule.fate.value,
                rule.reason,
            )
            for node, rule in npu.blocked(gear.model)
        ]
        doubt = [] if npu.measured else ["the target's rules are from its manual, and not measured"]
        columns = {**gear.columns, "blocked_nodes": blocked}
        return replace(gear, columns=columns, notes=gear.notes + doubt)

    return [Stage("placement", listed, is_exact=True)]
