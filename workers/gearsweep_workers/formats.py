"""Which files are models, and which reader opens each. Importing this loads no reader."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gearsweep_workers.side_files import SideFiles
    from gearsweep_workers.source import Source


def is_model(name: str, head: bytes | None = None) -> bool | None:
    """Say whether a file gets a row. None means that the first bytes are needed to tell."""
    return name.lower().endswith((".onnx", ".onnxtxt"))


def open_source(path: Path, side_files: SideFiles) -> Source:
    from gearsweep_workers.onnx_files.source import OnnxSource

    return OnnxSource(path, side_files)
