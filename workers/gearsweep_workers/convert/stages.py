"""The stages, in order: those that make each gear, and those that take the gears together."""

from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.convert.model_stages import Merge, ModelStage, Padding, Traffic
from gearsweep_workers.ir.dtypes import HALVES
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
