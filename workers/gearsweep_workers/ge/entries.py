"""Helpers for the two things that our schema leaves raw: text as bytes, and maps as entries."""

from typing import TypeAlias

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from gearsweep_workers.ge import ir_pb2 as ir

Entries: TypeAlias = "RepeatedCompositeFieldContainer[ir.Attr]"


def text(raw: bytes) -> str:
    """Decode a name or a string. Writers keep the stored bytes of text that has not changed."""
    return raw.decode(errors="backslashreplace")


def by_key(entries: Entries) -> dict[bytes, ir.AttrDef]:
    return {entry.key: entry.value for entry in entries}


def remove(entries: Entries, *keys: bytes) -> None:
    for position in reversed([at for at, entry in enumerate(entries) if entry.key in keys]):
        del entries[position]


def put(entries: Entries, key: bytes, value: ir.AttrDef) -> None:
    for entry in entries:
        if entry.key == key:
            entry.value.CopyFrom(value)
            return
    entries.add(key=key, value=value)
