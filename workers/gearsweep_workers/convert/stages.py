"""The stages, in order: those that make each gear, and those that take the gears together."""

from functools import partial

from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.convert.model_stages import Merge, ModelStage, Padding, Traffic
from gearsweep_workers.ir.dtypes import HALVES
from gearsweep_workers.ir.graph import Model, Node
from gearsweep_workers.passes.layout import stage as layout
from gearsweep_workers.passes.opset import stage as opset
from gearsweep_workers.passes.stage import Stage, StageContext
from gearsweep_workers.passes.target import stage as target
from gearsweep_workers.passes.user import stage as user
from gearsweep_workers.sources.source import GearFactory


def gear_stages(factory: GearFactory, context: StageContext) -> list[Stage]:
    return [
        Stage("gears", factory.source.make, is_exact=True),
        *target.stages(context),
        *opset.stages(context),
        *user.stages(context),
        *_for_npu(context),
        *_precision(factory, context),
        *layout.stages(context),
        *target.last_stages(context),
    ]


def model_stages(options: ModelOptions) -> list[ModelStage]:
    asked = (Traffic, options.traffic), (Padding, options.check_padding), (Merge, options.merge)
    return [stage() for stage, is_asked in asked if is_asked]


def _precision(factory: GearFactory, context: StageContext) -> list[Stage]:
    """A source that is narrow already needs the stage too, to be judged under true rounding."""
    dtypes = {known.dtype for known in factory.model.types.values()}
    casts = (node.attrs.get("to") for node in factory.model.graph.walk() if node.op == "Cast")
    if not context.options.sets_precision and HALVES.isdisjoint(dtypes.union(casts)):
        return []
    from gearsweep_workers.passes.precision import stage as precision  # Loads ONNX Runtime.

    return precision.stages(context)


def _for_npu(context: StageContext) -> list[Stage]:
    """What is left to do for a target once all rewrites have had their chance."""
    if not context.options.target:
        return []
    from gearsweep_workers.passes.cut.host import with_tail
    from gearsweep_workers.passes.rescale import stage as rescale  # Loads ONNX Runtime.
    from gearsweep_workers.passes.target.npu import Fate, load_npu

    npu = load_npu(context.options.target)

    def is_taken(node: Node, model: Model) -> bool:
        return npu.rule_for(node, model).fate is Fate.FINE

    tail = Stage("tail", partial(with_tail, is_taken=is_taken), is_exact=True)
    return [tail, rescale.stage(context, is_taken)] if npu.float16 else [tail]
