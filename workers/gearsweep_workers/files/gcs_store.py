"""Google Cloud Storage, through Arrow."""

import shutil
from datetime import timedelta
from functools import cache
from pathlib import Path

from pyarrow import fs

from gearsweep_workers.files.remote_stores import TIMEOUT_SECONDS, Stat, Store, dated_stat

_CHUNK_BYTES = 8 << 20


class GcsStore(Store):
    """Asks as nobody until it is refused: Arrow looks for absent credentials until it times out."""

    def __init__(self) -> None:
        patience = timedelta(seconds=TIMEOUT_SECONDS)
        self._files = fs.GcsFileSystem(anonymous=True, retry_time_limit=patience)
        self._with_credentials = cache(lambda: fs.GcsFileSystem(retry_time_limit=patience))

    def stat(self, url: str) -> Stat | None:
        info = self._files.get_file_info(_path(url))
        return dated_stat(info.size, info.mtime) if info.is_file else None

    def list_names(self, url: str) -> list[str]:
        selector = fs.FileSelector(_path(url), allow_not_found=True)
        return [info.base_name for info in self._files.get_file_info(selector)]

    def list_files(self, url: str) -> dict[str, Stat]:
        selector = fs.FileSelector(_path(url), allow_not_found=True, recursive=True)
        return {
            info.path.removeprefix(f"{_path(url)}/"): dated_stat(info.size, info.mtime)
            for info in self._files.get_file_info(selector)
            if info.is_file
        }

    def read(self, url: str, count: int | None) -> bytes:
        with self._files.open_input_stream(_path(url), compression=None) as stream:
            return bytes(stream.read(count))

    def write(self, url: str, data: bytes | memoryview) -> None:
        with self._files.open_output_stream(_path(url), compression=None) as stream:
            stream.write(data)

    def download(self, url: str, target: Path) -> None:
        stream = self._files.open_input_stream(_path(url), compression=None)
        with stream, target.open("wb") as file:
            shutil.copyfileobj(stream, file, _CHUNK_BYTES)

    def upload(self, source: Path, url: str) -> None:
        with (
            source.open("rb") as file,
            self._files.open_output_stream(_path(url), compression=None) as stream,
        ):
            shutil.copyfileobj(file, stream, _CHUNK_BYTES)

    def copy(self, url: str, target: str) -> None:
        self._files.copy_file(_path(url), _path(target))

    def remove(self, url: str) -> None:
        self._files.delete_file(_path(url))

    def remove_tree(self, url: str) -> None:
        if self.list_names(url):
            self._files.delete_dir_contents(_path(url), missing_dir_ok=True)

    def recover(self, error: Exception) -> bool:
        if is_refusal := isinstance(error, PermissionError):
            self._files = self._with_credentials()
        return is_refusal


@cache
def gcs_store(bucket: str) -> Store:
    return GcsStore()  # One for each bucket, as some are public and some are not.


def _path(url: str) -> str:
    return url.partition("://")[2]
