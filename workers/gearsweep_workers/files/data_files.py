"""The files of a user's own inputs: `.npz` files, and `test_data_set_*` folders of `.pb` files."""

import math
import re
import zipfile
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import xxhash

from gearsweep_workers.contract.errors import BadInput
from gearsweep_workers.files import stores
from gearsweep_workers.files.digests import hash_stored
from gearsweep_workers.files.names import is_hidden
from gearsweep_workers.files.stores import FileStat

TEST_SET = "test_data_set_"
TEST_TENSOR = re.compile(rf"(?:^|/){TEST_SET}[^/]*/(input|output)_(\d+)\.pb$")


def list_data(location: str) -> dict[str, FileStat]:
    """Describe the files that `data` names, by their locations and in order."""
    if stat := stores.stat(location):
        if not location.lower().endswith(".npz"):
            raise BadInput(f"data {location} is not a .npz file: save it with numpy.savez")
        return {location: stat}
    files = {
        f"{location}/{path}": stat
        for path, stat in sorted(stores.list_files(location).items())
        if not is_hidden(path)
        if path.lower().endswith(".npz") or TEST_TENSOR.search(f"{location}/{path}")
    }
    if not files:
        raise BadInput(f"there is no .npz file or {TEST_SET}* folder at {location}")
    return files


def hash_data(location: str) -> str:
    hashes = [(path, hash_stored(path)) for path in list_data(location)]
    return xxhash.xxh3_128_hexdigest(ascii(hashes).encode())


def fetch_data(locations: Iterable[str], root: str, scratch: Path) -> tuple[Path, ...]:
    """Return each sample below a folder, as a file or a folder on this machine."""
    samples: dict[Path, None] = {}
    for location in locations:
        path = Path(location)
        if stores.is_remote(location):
            path = scratch / location.removeprefix(root).lstrip("/")
            if ".." in path.parts:
                raise BadInput(f"data {location!r} lies outside its folder")
            if not path.exists():
                stores.download(location, path)
        samples[path.parent if TEST_TENSOR.search(location) else path] = None
    return tuple(samples)


def check_sound(location: str) -> None:
    """Raise BadInput for a damaged file, as far as that shows without reading its values."""
    from google.protobuf.message import DecodeError

    from gearsweep_workers.files.wire import fields, mapped

    path = Path(location)
    if not TEST_TENSOR.search(location):
        with _opened_npz(path):
            return
    if path.stat().st_size:
        try:
            with mapped(path) as buffer:
                deque(fields(buffer, 0, len(buffer)), maxlen=0)
        except DecodeError:
            raise BadInput(f"data {location} is truncated, or is no ONNX tensor") from None


def read_npz(path: Path) -> dict[str, Any]:
    with _opened_npz(path) as archive:
        return dict(archive)


def _check_npy(file: IO[bytes], size: int) -> None:
    from numpy.lib import format as npy

    is_first = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise ValueError("it holds Python objects")
    if file.tell() + math.prod(shape) * dtype.itemsize > size:
        raise ValueError(f"{file.name} is cut short")


@contextmanager
def _opened_npz(path: Path) -> Iterator[Any]:
    """Open an archive, having checked the header of each array in it."""
    import numpy as np

    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            if not archive:
                raise BadInput(f"data {path.name} must hold arrays: use numpy.savez")
            assert archive.zip
            for member in archive.zip.infolist():
                with archive.zip.open(member) as array:
                    _check_npy(array, member.file_size)
            yield archive
    except (
        ValueError,
        EOFError,
        RuntimeError,
        MemoryError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise BadInput(f"data {path.name} is not a sound .npz file of arrays: {error}") from None
