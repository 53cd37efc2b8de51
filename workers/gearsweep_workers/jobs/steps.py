"""The steps of a job that touch a model's bytes, and so run in a sandbox."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import xxhash

from gearsweep_workers import stores
from gearsweep_workers.errors import BadInput, ErrorKind
from gearsweep_workers.formats import open_source
from gearsweep_workers.jobs import machine
from gearsweep_workers.jobs.faults import Unreachable
from gearsweep_workers.jobs.job import Entry, Member, Receipt, SideFile, State
from gearsweep_workers.jobs.names import is_packed, readable
from gearsweep_workers.jobs.output import Output
from gearsweep_workers.options import ModelOptions
from gearsweep_workers.side_files import SideFiles


def fetch(name: str, source: str, scratch: Path) -> list[Member]:
    """Bring a file to this machine, unpack it, and return the models in it."""
    path = Path(source)
    if stores.is_remote(source) or readable(source) != source:  # ONNX Runtime needs UTF-8 paths.
        path = scratch / "fetched" / readable(path.name)
        try:
            stores.download(source, path)
        except FileNotFoundError:
            raise Unreachable(f"there is no file at {source}") from None
    elif not path.is_file():
        raise Unreachable(f"there is no file at {source}, or it is a broken link")
    elif not os.access(path, os.R_OK):
        raise Unreachable(f"there is no permission to read {source}")
    if not is_packed(name):
        return [Member(name, path, source)]
    from gearsweep_workers.jobs.unpack import unpack

    return unpack(name, path, source, scratch)


def convert(
    member: Member,
    receipt: Receipt,
    previous: Receipt | None,
    options: ModelOptions,
    threads: int,
    output: Output,
    staged: Path,
) -> Entry:
    """Make a model's gears in a staging folder, unless those of the last sweep still stand."""
    from gearsweep_workers.convert import convert_model

    machine.reset_peak_memory()
    own_hash = _own_hash(member)
    if previous and _could_stand(previous, receipt, output):
        side_files = member.side_files()
        for side_file in previous.side_files:
            with suppress(BadInput):
                side_files.locate(side_file.name)
        signed = _signed(receipt, own_hash, side_files, member)
        if signed.content_hash == previous.content_hash:
            return Entry(replace(signed, outputs=previous.outputs), unchanged=True)

    side_files = member.side_files()
    staged.mkdir()
    result = convert_model(
        member.path,
        staged,
        member.name,
        options,
        side_files=side_files,
        threads=threads,
        test_data=member.test_data,
    )
    receipt = _signed(receipt, own_hash, side_files, member)
    row = result.model
    row.content_hash = receipt.content_hash
    row.source_bytes = sum(p.stat().st_size for p in {member.path, *side_files.used.values()})
    row.peak_memory_bytes = machine.peak_memory_bytes()
    if any(outcome.error_kind == ErrorKind.OUT_OF_MEMORY for outcome in (row, *result.gears)):
        receipt.state = State.RETRY
    return Entry(receipt, result)


def identify(member: Member, receipt: Receipt) -> Receipt:
    """Return the receipt with the content hash of a model whose conversion did not return."""
    side_files = member.side_files()
    with suppress(Exception):
        open_source(member.path, side_files)
    return _signed(receipt, _own_hash(member), side_files, member)


def _could_stand(previous: Receipt, receipt: Receipt, output: Output) -> bool:
    same = previous.state == State.DONE and previous.key == receipt.key
    return same and output.holds(previous.outputs)


def _signed(receipt: Receipt, own_hash: str, side_files: SideFiles, member: Member) -> Receipt:
    """Return the receipt with the hash of the model and of every side file that it asked for."""
    content_hash = own_hash
    if side_files.used:
        content_hash = _hash_files(sorted(set(side_files.used.values())), own_hash)
    asked = [
        SideFile(name, stamp if member.origin else None)
        for name, stamp in side_files.stamps.items()
    ]
    return replace(receipt, content_hash=content_hash, side_files=asked)


def _own_hash(member: Member) -> str:
    test_files = sorted(path for folder in member.test_data for path in folder.glob("*.pb"))
    return _hash_files([member.path, *test_files])


def _hash_files(paths: Iterable[Path], start: str = "") -> str:
    digest = xxhash.xxh3_128(start.encode())
    for path in paths:
        with path.open("rb", buffering=0) as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()
