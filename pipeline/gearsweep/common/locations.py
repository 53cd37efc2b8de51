"""How users spell the places of files."""

import os
import posixpath
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from gearsweep.common.errors import UsageError
from gearsweep_workers.files import stores

PathLike = str | os.PathLike[str]

_CREDENTIALS = re.compile(
    r"""
      (?:s3a?|gc?s|hf):// [^/]* :                # These have no port, so that is a password.
    | [^/]*// [^/\[]* : (?!\d+/) .* @            # A password, which may hold a slash.
    | (?!hf:|abfs|s?ftp:|ssh:|hdfs:) [^/]*// [^/]* @  # A token, where no user's name belongs.
    | .* \? .* =                                 # A query, such as a signature.
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)


def path_text(path: object) -> str:
    if isinstance(path, str | os.PathLike):
        return os.fsdecode(path)
    raise UsageError(
        f"this takes a path or a URL, and not a {type(path).__name__}: "
        "for a model in memory, call gearsweep.make_gears, or save it first"
    )


def locate(text: PathLike, folder: str | None = None) -> str:
    """Return the absolute path or the URL that a user's spelling stands for."""
    text = path_text(text)
    if text.startswith("file://"):
        text = unquote(urlsplit(text).path)
    if re.match(r"[A-Za-z][\w+.-]*://", text):
        # The location goes into the tables and the report, where a secret must not.
        if _CREDENTIALS.match(text):
            raise UsageError(
                "a URL cannot hold credentials or options: give them in the environment, "
                "as with AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL"
            )
        return text.rstrip("/")
    if folder and stores.is_remote(folder) and not text.startswith("/"):
        scheme, _, key = folder.partition("://")
        return f"{scheme}://{posixpath.normpath(f'{key}/{text}')}"
    path = Path(folder or "", os.path.expanduser(text))  # noqa: PTH111 - `~x` may be a name
    # Links stay as they are: a model's name and its side files go by the path as it was given.
    # Only `link/..` is followed, since it is beside the link's target and not beside the link.
    while ".." in path.parts:
        step = path.parts.index("..")
        start = Path(*path.parts[:step]).absolute()
        start = Path(os.path.realpath(start)) if start.is_symlink() else start
        path = start.parent.joinpath(*path.parts[step + 1 :])
    return os.path.abspath(path)  # noqa: PTH100
