"""The output folder: where things lie in it, and the journal in which workers note changes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import replace
from pathlib import Path

import msgspec
import xxhash

from gearsweep_workers.contract.receipts import Build, Receipt, decode_receipt
from gearsweep_workers.contract.rows import ModelResult
from gearsweep_workers.files import stores

MODELS = "models"
STATE = ".gearsweep"
NOTE_SUFFIX = ".receipt"

_TABLE_BYTES, _ROW_BYTES = 300_000, 3000


def model_folder(name: str) -> str:
    return f"{MODELS}/{name}"


def stored_rows(build: Build) -> ModelResult:
    """Return a build's rows with paths as a draft has them."""
    result = msgspec.convert(build.plain_rows(), ModelResult)
    return _moved(result, lambda path: path.removeprefix(f"{model_folder(result.model.model)}/"))


def published_rows(result: ModelResult) -> ModelResult:
    """A draft gives paths within the model's folder, and the tables within the output folder."""
    return _moved(result, lambda path: f"{model_folder(result.model.model)}/{path}")


def _moved(result: ModelResult, moved: Callable[[str], str]) -> ModelResult:
    model, gears = copy(result.model), list(map(copy, result.gears))
    model.merged_path = model.merged_path and moved(model.merged_path)
    for gear in gears:
        gear.path = gear.path and moved(gear.path)
        gear.tail_path = gear.tail_path and moved(gear.tail_path)
    for outcome in (model, *gears):
        outcome.compile_path = outcome.compile_path and moved(outcome.compile_path)
    backends = [replace(row, path=row.path and moved(row.path)) for row in result.backends]
    return replace(result, model=model, gears=gears, backends=backends)


class Output:
    def __init__(self, location: str) -> None:
        self.location = location
        self.is_remote = stores.is_remote(location)
        self.state = f"{location}/{STATE}"
        self.ledger = f"{self.state}/ledger.parquet"
        self.lock = f"{self.state}/lock"
        self.holder = self.lock if self.is_remote else f"{self.state}/holder"
        """Says which sweep has the folder. Every node reads it."""
        self.journal = f"{self.state}/journal"
        self.staging = f"{self.state}/staging"

    @contextmanager
    def open_staging(self, models: int) -> Iterator[None]:
        """Give workers a place to work, and keep room for the tables in case the disk fills."""
        try:
            if not self.is_remote:
                Path(self.staging).mkdir(exist_ok=True)
                with suppress(OSError):
                    Path(self.staging, "reserve").write_bytes(
                        bytes(_TABLE_BYTES + _ROW_BYTES * models)
                    )
            yield
        finally:
            stores.remove_tree(self.staging)

    def note_of(self, name: str) -> str:
        """Return the journal's file for a model. It has one writer, as NFS and stores require."""
        return f"{self.journal}/{xxhash.xxh3_128_hexdigest(name.encode())}{NOTE_SUFFIX}"

    def claim(self, receipt: Receipt, loose: list[str]) -> None:
        """Note that these files are about to come or go."""
        claim = replace(receipt, is_recorded=False, loose=loose)
        stores.write_bytes(self.note_of(receipt.name), claim.encode())

    def record(self, receipt: Receipt) -> Receipt:
        stores.write_bytes(self.note_of(receipt.name), receipt.encode())
        return receipt


def read_note(location: str) -> Receipt | None:
    try:
        return decode_receipt(stores.read_bytes(location))
    except (FileNotFoundError, msgspec.DecodeError):  # A power cut may leave a file empty.
        return None
