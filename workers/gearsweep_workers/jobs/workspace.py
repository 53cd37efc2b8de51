"""Where a model's files wait between its tasks: in the output folder's staging, for every node.

If that is in a store, each node works on a copy, which it fetches once.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gearsweep_workers.files import stores
from gearsweep_workers.files.scratch import locked, node_folder
from gearsweep_workers.jobs.output import Output

FILES, RECORDS = "files", "records"
"""The folders of what is to be published, and of what only the later tasks need."""
_IS_A_COPY = ".copy"


class Workspace:
    def __init__(self, output: Output, token: str, name: str) -> None:
        self.location = f"{output.staging}/{name}"
        self._is_remote = output.is_remote
        self.folder = node_folder(token) / name if output.is_remote else Path(self.location)
        self.records = self.folder / RECORDS
        # On a disk it stands apart, since the whole of it becomes the model's folder.
        self.files = self.folder / FILES if output.is_remote else Path(f"{self.location}.{FILES}")
        self.shared_files = f"{self.location}/{FILES}" if output.is_remote else str(self.files)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Name a folder for one task. It is not made beforehand, since most are never needed."""
        folder = self.folder / os.urandom(8).hex()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def fetching(self) -> Iterator[None]:
        """Take turns with this node's other tasks, so that they do not all fetch the same."""
        if not self._is_remote:
            yield
            return
        self.folder.mkdir(exist_ok=True)
        with locked(self.folder):
            yield

    def push(self, *starts: str, keeps_copy: bool = True) -> None:
        """Let every node see the files whose paths start in one of these ways."""

        def upload(path: str) -> None:
            stores.move(self.folder / path, f"{self.location}/{path}")

        if self._is_remote:
            paths = [p for p in stores.list_files(str(self.folder)) if p.startswith(starts)]
            stores.change_all(self.location, upload, paths)
            self._note_copy() if keeps_copy else self.remove(is_shared=False)

    def pull(self, *starts: str) -> None:
        def download(path: str) -> None:
            if not (self.folder / path).exists():
                stores.download(f"{self.location}/{path}", self.folder / path)

        if self._is_remote:
            with self.fetching():
                self._note_copy()
                paths = [p for p in stores.list_files(self.location) if p.startswith(starts)]
                stores.change_all(self.location, download, paths)

    def remove(self, *, is_shared: bool = True) -> None:
        if self._is_remote and is_shared:
            stores.remove_tree(self.location)
        for folder in (self.files, self.folder):
            shutil.rmtree(folder, ignore_errors=True)

    def _note_copy(self) -> None:
        """A node that takes on a copy drops those of the models that are done."""
        if not (self.folder / _IS_A_COPY).exists():
            self.folder.mkdir(exist_ok=True)
            copies = [mark.parent for mark in self.folder.parent.glob(f"*/{_IS_A_COPY}")]
            staged = stores.list_names(stores.parent(self.location)) if copies else []
            for copy in copies:
                if copy.name not in staged:
                    shutil.rmtree(copy, ignore_errors=True)
            (self.folder / _IS_A_COPY).touch()
