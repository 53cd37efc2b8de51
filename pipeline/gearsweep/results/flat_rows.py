"""Reading a sweep's tables quickly: nested columns are made flat before they reach Python."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc


def rows(table: pa.Table, names: Iterable[str]) -> Iterable[tuple[Any, ...]]:
    return zip(*(table[name].to_pylist() for name in names), strict=True)


def ports_text(column: pa.ChunkedArray, *, typed: bool) -> pa.Array:
    """Spell out each row's ports: `ids[1,8] mask[1,8]`, or `ids: int64[1,8]; ...` if typed."""
    lists = column.combine_chunks()
    ports = lists.values
    sizes = pc.binary_join(ports.field("shape").cast(pa.list_(pa.string())), ",")
    shapes = pc.replace_substring(sizes, "-1", "?").fill_null("...")
    parts = [ports.field("name"), "[", shapes, "]"]
    if typed:
        parts[1:1] = [": ", ports.field("dtype")]
        formats = pc.binary_join_element_wise("", ports.field("format"), " ")
        parts.append(pc.if_else(pc.equal(formats, " ND"), "", formats))
    texts = pa.ListArray.from_arrays(lists.offsets, pc.binary_join_element_wise(*parts, ""))
    return pc.binary_join(texts, "; " if typed else " ")
