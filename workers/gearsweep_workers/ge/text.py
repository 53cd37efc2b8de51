"""Protobuf's text format, which both kinds of dump use."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from google.protobuf import text_encoding, text_format
from google.protobuf.message import Message

from gearsweep_workers.errors import BadInput
from gearsweep_workers.ge.pieces import Piece, Placeholders, chunks

MAX_TEXT_BYTES = 4 << 30
_MAX_DEPTH = 100  # What the binary parser allows.
_LONG_LINE = 4096
_MAX_OTHER_ESCAPES = 1 << 20
_BYTES_FIELD = re.compile(r'(\s*(?:data|bt|s|strings)\s*:\s*)"((?:[^"\\]++|\\.)*+)"\s*')
_AnyMessage = TypeVar("_AnyMessage", bound=Message)


def parse_text(path: Path, message: _AnyMessage) -> _AnyMessage:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise BadInput("the dump is larger than 4 GiB: dump without weights, or export an .air")
    placeholders = Placeholders()
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = (_lifted(line, placeholders) for line in file)
            text_format.ParseLines(lines, message, max_recursion_depth=_MAX_DEPTH)  # type: ignore[attr-defined]
    except UnicodeDecodeError as error:
        raise BadInput(f"the dump is not UTF-8 ({error}): save it as UTF-8") from None
    except (text_format.ParseError, ValueError, OverflowError) as error:
        detail = str(error)
        if len(detail) > 300:  # It quotes the whole line.
            detail = f"{detail[:100]} ... {detail[-200:]}"
        raise BadInput(f"the dump is truncated or damaged, at line:column {detail}") from None
    if placeholders.held:
        _put_back(message, placeholders.held)
    return message


def _lifted(line: str, placeholders: Placeholders) -> str:
    """Keep a tensor from protobuf's tokeniser, which would need 200 times its size in memory."""
    if len(line) < _LONG_LINE:
        return line
    if field := _BYTES_FIELD.fullmatch(line):
        return f'{field[1]}"{placeholders.hold(text_encoding.CUnescape(field[2])).decode()}"'
    if line.count("\\") > _MAX_OTHER_ESCAPES:
        raise BadInput(
            f"the dump is truncated or damaged: the data in {line[:40].strip()!r}... is not "
            "one whole field on a line of its own"
        )
    return line


def _put_back(message: Message, held: dict[bytes, Piece]) -> None:
    for field, value in message.ListFields():
        if field.message_type:
            for nested in value if field.is_repeated else [value]:
                _put_back(nested, held)
        elif field.type == field.TYPE_BYTES and field.is_repeated:
            value[:] = [held.pop(item, item) for item in value]
        elif field.type == field.TYPE_BYTES and value in held:
            setattr(message, field.name, held.pop(value))


def printed(message: Message, placeholders: Placeholders) -> Iterator[bytes]:
    """Yield a message's text, with the escaped data in place of each token."""
    text = text_format.MessageToBytes(message, as_utf8=False)
    for part in re.split(b"(%s[0-9]+)" % placeholders.prefix, text):
        if part.startswith(placeholders.prefix):
            for chunk in chunks(placeholders.held[part]):
                yield text_encoding.CEscape(chunk, False).encode()
        else:
            yield part
