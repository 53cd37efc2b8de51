"""The program that a local Ray runs as its worker: Ray's own, with fewer imports."""

import runpy

from ray.util import serialization_addons


def skip_optional_serializers() -> None:
    """Ray would import Arrow, NumPy and pydantic, to pickle types that no shard holds."""
    serialization_addons.apply = lambda _: None


if __name__ == "__main__":
    skip_optional_serializers()
    runpy.run_module("ray._private.workers.default_worker", run_name="__main__")
