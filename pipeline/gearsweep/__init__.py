"""Verified static-shape variants of whole model zoos."""

import importlib
from typing import TYPE_CHECKING, Any

from gearsweep_workers import __version__

__all__ = [
    "ModelError",
    "ModelFacts",
    "Options",
    "Runner",
    "Sweep",
    "SweepOptions",
    "UsageError",
    "__version__",
    "convert",
    "diff",
    "inspect",
    "load",
    "make_gears",
    "reduce",
    "run",
]

if TYPE_CHECKING:
    from gearsweep.changes.compare import diff
    from gearsweep.commands.api import convert, run
    from gearsweep.commands.in_memory import make_gears
    from gearsweep.commands.inspection import inspect
    from gearsweep.commands.reduction import reduce
    from gearsweep.common.errors import UsageError
    from gearsweep.common.keywords import Options, SweepOptions
    from gearsweep.results.tables import Sweep, load
    from gearsweep.serving.runner import Runner
    from gearsweep_workers.contract.errors import ModelError
    from gearsweep_workers.contract.facts import ModelFacts
else:
    # Each is imported when it is first used, so that `gearsweep --help` waits for none of them.
    _EXPORTS = {
        "gearsweep.changes.compare": ["diff"],
        "gearsweep.commands.api": ["convert", "run"],
        "gearsweep.commands.in_memory": ["make_gears"],
        "gearsweep.commands.inspection": ["inspect"],
        "gearsweep.commands.reduction": ["reduce"],
        "gearsweep.common.errors": ["UsageError"],
        "gearsweep.common.keywords": ["Options", "SweepOptions"],
        "gearsweep.results.tables": ["Sweep", "load"],
        "gearsweep.serving.runner": ["Runner"],
        "gearsweep_workers.contract.errors": ["ModelError"],
        "gearsweep_workers.contract.facts": ["ModelFacts"],
    }

    def __getattr__(name: str) -> Any:
        for module, names in _EXPORTS.items():
            if name in names:
                return getattr(importlib.import_module(module), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
