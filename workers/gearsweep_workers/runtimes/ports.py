"""Arrays in the layouts and types in which a model, a file or a comparison takes them."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from gearsweep_workers.ir.graph import Model
from gearsweep_workers.ir.tensors import Array, is_extended, is_float, numpy_type
from gearsweep_workers.runtimes.compare import widened


def transposed(
    arrays: Mapping[str, Array], perms: Mapping[str, Sequence[int]], *, back: bool = False
) -> dict[str, Array]:
    """Go from a source's layouts to those of a gear with these `port_perms`, or back."""
    orders = {name: np.argsort(perm) if back else perm for name, perm in perms.items()}
    return {name: x.transpose(orders[name]) if name in orders else x for name, x in arrays.items()}


def as_inputs_of(model: Model, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """Return those that a model takes, each in the type that it declares."""
    names = filter(feeds.__contains__, model.graph.inputs)
    return {n: np.asarray(feeds[n], numpy_type(model.type(n).dtype), "C") for n in names}


def in_type(value: Array, dtype: np.dtype[np.generic]) -> Array:
    """Return an array in another type, if that only rounds floats; else return it as it is."""
    if dtype.kind == "O":
        return value.astype(str).astype(dtype) if value.dtype.kind in "SU" else value
    if not (value.dtype.kind in "fiub" or is_extended(value)):
        return value
    with np.errstate(all="ignore"):
        converted = value.astype(dtype, copy=False)
    return converted if is_float(converted) or np.array_equal(converted, value) else value


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write types that plain NumPy reads. `np.savez` refuses an array that is called `file`."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array.astype(str) if array.dtype == object else widened(array))
