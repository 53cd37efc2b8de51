"""Which files are models, and which reader opens each. Importing this loads no reader."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from gearsweep_workers.errors import BadInput, Unsupported
from gearsweep_workers.ge.sniff import Kind, kind_of

if TYPE_CHECKING:
    from gearsweep_workers.side_files import SideFiles
    from gearsweep_workers.source import Source

HEAD_BYTES = 4096

_ONNX_SUFFIXES = (".onnx", ".onnxtxt")
_OM_SUFFIXES = (".om", ".omc", ".om2", ".exeom")
_MODEL_SUFFIXES = (*_ONNX_SUFFIXES, *_OM_SUFFIXES, ".air")
_ONNX_START = b"\x08"  # The field ir_version.


def is_model(name: str, head: bytes | None = None) -> bool | None:
    """Say whether a file gets a row. None means that its first `HEAD_BYTES` are needed to tell.

    A file with a model's suffix always gets one, so that a damaged model is reported.
    """
    if name.lower().endswith(_MODEL_SUFFIXES):
        return True
    return None if head is None else kind_of(head) is not None


def open_source(path: Path, side_files: SideFiles) -> Source:
    kind = _ge_kind(path)
    if kind is None:
        from gearsweep_workers.onnx_files.source import OnnxSource

        return OnnxSource(path, side_files)

    from gearsweep_workers.ge_gears.source import ContainerSource, GraphSource

    if kind == "om":
        return ContainerSource(path, side_files)
    return GraphSource(path, side_files, kind)


def _ge_kind(path: Path) -> Kind | None:
    """Go by content first. The suffix only chooses the reader that will explain a bad file."""
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    name = path.name.lower()
    if kind := kind_of(head):
        return kind
    if not head:
        raise BadInput("the file is empty: download or export it again")
    if head.startswith(b"version https://git-lfs"):
        raise BadInput("the file is a Git LFS pointer, not a model: run `git lfs pull`")
    if head.startswith(_ONNX_START):
        return None
    if name.endswith(_OM_SUFFIXES):
        if head.startswith(b"PK\x03\x04"):
            raise Unsupported(
                "this is an OM2 package, a zip archive of compiled code with no graph to read: "
                "start from the model that it was compiled from"
            )
        if head.startswith(b"PICO"):
            raise Unsupported("this .om is for HiSilicon's SVP vision chips, and is not a GE model")
        return "om"
    if name.endswith((".txt", ".pbtxt")):
        raise BadInput(
            "the text is not a GE dump (ge_proto_*.txt or ge_onnx_*.pbtxt) in UTF-8; "
            "ONNX text must have the suffix .onnxtxt"
        )
    return "air" if name.endswith(".air") else None
