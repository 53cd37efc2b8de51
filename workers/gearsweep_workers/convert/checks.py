"""What can be checked of options before any model is read. Importing this loads no ONNX."""

from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.request.names import check_dim_names
from gearsweep_workers.request.plan import check_request
from gearsweep_workers.request.precision import precision_request

__all__ = ["check_dim_names", "check_options"]


def check_options(options: ModelOptions) -> None:
    """Raise InvalidGear or ValueError for a request that no model could meet."""
    check_request(options)
    precision_request(options)
    if options.layout != "onnx":
        from gearsweep_workers.passes.layout.target import load_target

        load_target(options.layout)
    if options.target is not None:
        from gearsweep_workers.passes.target.stage import check_target

        check_target(options)
