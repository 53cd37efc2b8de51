"""Protobuf's text format, which both kinds of dump use."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from google.protobuf import text_encoding, text_format
from google.protobuf.message import Message

from gearsweep_workers.errors import BadInput
from gearsweep_workers.ge.pieces import Placeholders, chunks

_MAX_DEPTH = 100  # What the binary parser allows.
_AnyMessage = TypeVar("_AnyMessage", bound=Message)


def parse_text(path: Path, message: _AnyMessage) -> _AnyMessage:
    try:
        with path.open(encoding="utf-8-sig") as lines:
            text_format.ParseLines(lines, message, max_recursion_depth=_MAX_DEPTH)  # type: ignore[attr-defined]
    except UnicodeDecodeError as error:
        raise BadInput(f"the dump is not UTF-8 ({error}): save it as UTF-8") from None
    except (text_format.ParseError, ValueError, OverflowError) as error:
        detail = str(error)
        if len(detail) > 300:  # It quotes the whole line, which can be a tensor.
            detail = f"{detail[:100]} ... {detail[-200:]}"
        raise BadInput(f"the dump is truncated or damaged, at line:column {detail}") from None
    return message


def printed(message: Message, placeholders: Placeholders) -> Iterator[bytes]:
    """Yield a message's text, with the escaped data in place of each token."""
    text = text_format.MessageToBytes(message, as_utf8=False)
    for part in re.split(b"(%s[0-9]+)" % placeholders.prefix, text):
        if part.startswith(placeholders.prefix):
            for chunk in chunks(placeholders.held[part]):
                yield text_encoding.CEscape(chunk, False).encode()
        else:
            yield part
