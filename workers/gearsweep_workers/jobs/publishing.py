"""Changes a model's folder so that a kill at any moment loses nothing and misleads nobody.

Before a file may appear or go, the journal lists it as loose, and good files are in a second place
before they leave the first. So all that recovery ever does is to remove loose files.
"""

import itertools
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

from gearsweep_workers.contract.faults import InTheWay
from gearsweep_workers.contract.receipts import Build, OutputFile, Receipt
from gearsweep_workers.contract.rows import GEARS_JSON
from gearsweep_workers.files import stores
from gearsweep_workers.files.digests import hash_files, hash_stored
from gearsweep_workers.files.formats import is_model
from gearsweep_workers.files.stores import FileStat
from gearsweep_workers.jobs.output import Output, model_folder

LAST_GOOD = "last_good"


def staged_files(staged: Path) -> list[OutputFile]:
    found = sorted(stores.list_files(str(staged)).items())
    return [OutputFile(path, stat.size, hash_files([staged / path])) for path, stat in found]


class ModelFolder:
    def __init__(self, output: Output, name: str) -> None:
        self._output = output
        self._relative = model_folder(name)
        self.location = f"{output.location}/{self._relative}"

    def intact(self, build: Build) -> Build | None:
        """Return a build, with its files' present versions, if they are the files that it made."""
        found = stores.list_files(self.location) if build.files else {}
        for file in build.files:
            stat = found.get(path := build.path_of(file))
            if not stat or stat.size != file.size:
                return None
            is_in_doubt = stat.version != file.version and file.digest
            if is_in_doubt and hash_stored(f"{self.location}/{path}") != file.digest:
                return None
        return _with_versions(build, found)

    def restage(self, build: Build, files: Iterable[OutputFile], staged: Path) -> None:
        for file in files:
            stores.duplicate(f"{self.location}/{build.path_of(file)}", f"{staged}/{file.path}")

    def check_room(self, receipt: Receipt, paths: Iterable[str]) -> dict[str, FileStat]:
        """Return the files that are here, unless one of the user's is in the way of these."""
        found = stores.list_files(self.location)
        if foreign := found.keys() - set(receipt.paths):
            files = set(map(PurePosixPath, paths))
            folders = {folder for file in files for folder in file.parents}
            for path in map(PurePosixPath, sorted(foreign)):
                if path in folders or not files.isdisjoint((path, *path.parents)):
                    raise InTheWay(
                        f"{self.location}/{path} is in the way, and gearsweep did not write it: "
                        "move it, and run again"
                    )
        return found

    def publish(self, receipt: Receipt, build: Build, staged: str | None = None) -> Receipt:
        """Put a build at the top of the folder, and keep the good outputs that it lacks."""
        receipt = replace(self.tidied(receipt), builds=receipt.stored)
        if receipt.builds or build.files:
            receipt = self._vacated(receipt, self.check_room(receipt, build.paths))
            self._output.claim(receipt, receipt.loose + build.paths)
            receipt = self.tidied(receipt)
        if staged and build.files:
            self._move_in(build, staged)
            build = _with_versions(build, stores.list_files(self.location))
        builds, loose = [build], []
        for older in receipt.builds:
            if build.supersedes(older):
                loose += older.paths
            else:
                builds.append(older)
        receipt = replace(receipt, builds=builds, loose=loose)
        return self.tidied(self._output.record(receipt))

    def tidied(self, receipt: Receipt) -> Receipt:
        """Remove a receipt's loose files, and the folders that this leaves empty."""
        stores.change_all(self.location, self._remove, receipt.loose)
        return replace(receipt, loose=[]) if receipt.loose else receipt

    def _remove(self, path: str) -> None:
        parts = f"{self._relative}/{path}".split("/")
        if ".." in parts:
            return  # The folder, and so its ledger, may have come from someone else.
        with suppress(IsADirectoryError):
            stores.remove(f"{self.location}/{path}")
        if not self._output.is_remote:
            with suppress(OSError):
                for depth in range(len(parts) - 1, 1, -1):
                    Path(self._output.location, *parts[:depth]).rmdir()

    def _vacated(self, receipt: Receipt, found: Mapping[str, FileStat]) -> Receipt:
        """Copy the build at the top aside, and return a receipt in which its files are loose."""
        top = next((build for build in receipt.builds if not build.place), None)
        if not top:
            return receipt
        taken = {"/".join(path.split("/")[:2]) for path in (*found, *receipt.paths)}
        places = (f"{LAST_GOOD}/{number}" for number in itertools.count(1))
        aside = replace(top, place=next(place for place in places if place not in taken))
        self._output.claim(receipt, aside.paths)

        def copy(path: str) -> None:
            stores.duplicate(f"{self.location}/{path}", f"{self.location}/{aside.place}/{path}")

        stores.change_all(self.location, copy, list(found.keys() & top.paths))
        builds = [aside if build is top else build for build in receipt.builds]
        return replace(receipt, builds=builds, loose=top.paths)

    def _move_in(self, build: Build, staged: str) -> None:
        if not self._output.is_remote:
            with suppress(OSError):  # It fails if there are files already.
                stores.move(Path(staged), self.location)
                return

        def move(path: str) -> None:
            if stores.is_remote(staged):
                stores.duplicate(f"{staged}/{path}", f"{self.location}/{path}")
            else:
                stores.move(Path(staged, path), f"{self.location}/{path}")

        for _, paths in itertools.groupby(sorted(build.paths, key=_turn), _turn):
            stores.change_all(self.location, move, list(paths))


def _turn(path: str) -> int:
    """No file appears before those that it names: first weights, then gears, then their list."""
    return 2 if path == GEARS_JSON else int(bool(is_model(path)))


def _with_versions(build: Build, found: Mapping[str, FileStat]) -> Build:
    files = [replace(file, version=found[build.path_of(file)].version) for file in build.files]
    return replace(build, files=files)
