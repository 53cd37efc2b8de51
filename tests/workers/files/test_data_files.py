import io
import tracemalloc
import zipfile

import numpy as np
import pytest
from onnx import numpy_helper

from gearsweep_workers.contract.errors import BadInput
from gearsweep_workers.files.data_files import check_sound, read_npz
from support.zoos import write


@pytest.mark.parametrize("name", ["a.npz", "test_data_set_0/input_0.pb"])
def test_a_check_holds_none_of_the_values(name, tmp_path):
    values, path = np.zeros(16 << 20, np.uint8), tmp_path / name
    if name.endswith(".npz"):
        np.savez_compressed(path, x=values)
    else:
        write(path, numpy_helper.from_array(values).SerializeToString())
    tracemalloc.start()
    try:
        check_sound(str(path))
        assert tracemalloc.get_traced_memory()[1] < values.nbytes / 8
    finally:
        tracemalloc.stop()


def npy(version):
    np.lib.format.write_array(file := io.BytesIO(), np.arange(100), version)
    return file.getvalue()


def archive_of(content, folder):
    with zipfile.ZipFile(folder / "a.npz", "w") as archive:
        archive.writestr("x.npy", content)
    return folder / "a.npz"


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_each_version_of_the_format_is_sound(version, tmp_path):
    check_sound(str(path := archive_of(npy(version), tmp_path)))
    assert read_npz(path)["x"].tolist() == list(range(100))


@pytest.mark.parametrize("length", [0, 3, 9, 40, -1])
def test_an_array_that_is_cut_short_is_refused(length, tmp_path):
    with pytest.raises(BadInput, match="not a sound"):
        check_sound(str(archive_of(npy((1, 0))[:length], tmp_path)))
