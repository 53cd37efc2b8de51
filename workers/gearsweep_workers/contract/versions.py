"""The versions of all that shapes a model's outputs."""

import ast
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib import machinery, metadata, util
from pathlib import Path

import xxhash

import gearsweep_workers
from gearsweep_workers.contract.options import ModelOptions

_LIBRARIES = ("numpy", "onnx", "onnxruntime", "protobuf")
_VERIFIER = (
    "verify/*.py",
    *(f"runtimes/{name}.py" for name in ("compare", "loading", "ort", "ports", "tolerances")),
    *("passes/precision/rounding.py", "ge_lowering/**/*.py", "sources/ge_readback.py"),
)
_PYTHONS_OWN = {*sys.stdlib_module_names, "__main__"}


def versions(passes: Iterable[str] = (), folders: Sequence[str] = ()) -> dict[str, str]:
    """Return the version of each library, and of each of these passes under its own name."""
    return _libraries() | {name: _pass_version(name, folders) for name in passes}


def verifier_version(options: ModelOptions) -> str:
    """Hash all that a verdict depends on but the gear, its source and the user's data."""
    chosen = (
        options.verify,
        options.values,
        options.tolerance,
        options.batch_axes,
        options.out_nodes,
    )
    libraries = [_libraries()[name] for name in _LIBRARIES]
    return _hash([repr((_code(*_VERIFIER), libraries, chosen)).encode()])


@cache
def _libraries() -> dict[str, str]:
    # Two installs from Git can differ under one version number, so the code itself is hashed.
    own = f"{gearsweep_workers.__version__}+{_code('**/*.py', '**/*.toml')}"
    return {"gearsweep": own} | {name: _library_version(name) for name in _LIBRARIES}


def _library_version(name: str) -> str:
    """ONNX Runtime's builds have several names and overwrite one another, so its metadata may be
    missing or another build's. The module's own text is read, since importing it is slow."""
    spec = util.find_spec(name) if name == "onnxruntime" else None
    text = Path(spec.origin).read_text("utf-8") if spec and spec.origin else ""
    own = re.search(r'^__version__ = "(.+)"', text, re.MULTILINE)
    return own[1] if own else metadata.version(name)


@cache
def _code(*globs: str) -> str:
    package = Path(gearsweep_workers.__file__).parent
    return _hash(map(Path.read_bytes, sorted(f for each in globs for f in package.glob(each))))


def _pass_version(name: str, folders: Sequence[str]) -> str:
    """Hash a pass's package, the user's modules that it imports, and the installed ones' versions.

    Nothing is imported, so this is safe in the driver, and sees imports inside functions too.
    """
    own = name.partition(":")[0].partition(".")[0]
    waiting, parts = [own], dict[str, bytes]()
    while waiting:
        if (module := waiting.pop()) in parts:
            continue
        files = _files_of(module, folders)
        release = _release(module) if any("-packages/" in str(file) for file in files[:1]) else ""
        texts = list(map(Path.read_bytes, files)) if module == own or not release else []
        parts[module] = b"".join([release.encode(), *texts])
        if not release:
            waiting += {each for text in texts for each in _imports(text)} - _PYTHONS_OWN
    return "+".join(filter(None, (_release(own), _hash(parts[each] for each in sorted(parts)))))


def _files_of(module: str, folders: Sequence[str]) -> list[Path]:
    spec = machinery.PathFinder.find_spec(module, [*folders, *sys.path]) or util.find_spec(module)
    if spec and spec.submodule_search_locations:
        roots = map(Path, spec.submodule_search_locations)
        return sorted(
            file for root in roots for kind in ("*.py", "*.so") for file in root.rglob(kind)
        )
    return [Path(spec.origin)] if spec and spec.has_location and spec.origin else []


def _release(module: str) -> str:
    return ",".join(map(metadata.version, _distributions().get(module, ())))


_distributions = cache(metadata.packages_distributions)


def _imports(text: bytes) -> Iterator[str]:
    with suppress(SyntaxError, ValueError):  # Importing it will say what is wrong.
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]


def _hash(parts: Iterable[bytes]) -> str:
    return xxhash.xxh32_hexdigest(b"".join(parts))
