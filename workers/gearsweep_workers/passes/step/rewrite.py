"""From a decoder to its step gear.

The earlier tokens' rows come last in the cache, so the gear is the source at a full cache: masks,
windows and relative biases hold as they are. What is left is to hide the empty slots, to look up
positions by `past_length`, and to return only what is new.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.ir.dtypes import FLOATS, DType, Type
from gearsweep_workers.ir.edits import live_nodes, recast, renamed
from gearsweep_workers.ir.graph import Graph, Model, Node
from gearsweep_workers.ir.tensors import Tensor
from gearsweep_workers.ops.builder import Builder
from gearsweep_workers.ops.operators import BROADCASTS, UNARY, family
from gearsweep_workers.passes.gear import Step
from gearsweep_workers.passes.step.counting import past_the_positions
from gearsweep_workers.passes.step.decoder import Growing
from gearsweep_workers.passes.step.masks import check_masks
from gearsweep_workers.passes.step.positions import Table, tables
from gearsweep_workers.passes.step.views import Views

IDS, PAST_LENGTH, NEW_LENGTH, LOGITS = "input_ids", "past_length", "new_length", "logits"

_HIDDEN = -3e4
"""The score of an empty slot. It leaves float16 the room to subtract the largest score."""
_SIZED = family("Expand Pad Reshape Slice Split Tile Trilu")
_PRODUCTS = family("Einsum MatMul MatMulInteger com.microsoft.FusedMatMul")
_PICKS = family("Gather ReduceMax Slice Split")
"""They take the new rows out of a cache, or the largest score, which a Softmax then cancels."""
_RANGING = family("DynamicQuantizeLinear com.microsoft.DynamicQuantizeMatMul")
_ACROSS = _RANGING | family("Conv CumSum LogSoftmax Softmax")
"""They keep an axis, and yet mix its elements."""
_BY_ROW = UNARY | BROADCASTS | family("MatMul com.microsoft.MatMulNBits")
_POSITION_INPUTS = {"RotaryEmbedding": (3, 1), "com.microsoft.RotaryEmbedding": (1, 2)}
"""Where these take positions, and the table that those index."""


class StepBuilder(Builder):
    def __init__(self, views: Views, step: Step, shared: dict[object, Tensor]) -> None:
        """`shared` holds the tables of a model's gears, so that each is stored once."""
        super().__init__(views.model)
        self._views, self._decoder, self._step, self._shared = views, views.decoder, step, shared
        self._slots = step.context - step.chunk
        self._ports = {name: self.fresh(f"step_{name}") for name in (IDS, PAST_LENGTH, NEW_LENGTH)}
        self._types = {
            name: Type(DType.INT32, (step.batch, step.chunk) if port == IDS else (step.batch,))
            for port, name in self._ports.items()
        }
        self._producers = views.model.producers()
        self._weights: set[str] = set()
        """The values that come of a Softmax that does not see the empty slots."""
        self._made: dict[object, str] = {}
        self.constants.update(views.model.constants)

    def build(self) -> Model:
        """Return the gear, but with all that its shapes decide yet to be folded."""
        views, decoder, step = self._views, self._decoder, self._step
        self._feed_source()
        nodes = views.model.graph.nodes
        readers = (node for node in nodes if node.outputs[0] in views.data)
        reads = [(name, node) for node in readers for name in node.inputs if name in views.counted]
        found = tables(views, [name for name, node in reads if self._is_placed(name, node)], step)
        for node in nodes:
            inputs = [self._input(node, name, found) for name in node.inputs]
            self._check_positions(node, found)
            self.add(self._hiding(node.replace(tuple(inputs))))
        check_masks(views, [name for name, _ in reads if views.grows(name)], step)
        outputs = {LOGITS: self._last_logits()}
        outputs |= {cache.present: self._new_rows(cache) for cache in decoder.caches}
        made = {name: self.op("Identity", value) for name, value in outputs.items()}

        ports = self._ports | made
        names = {name: self.fresh(f"source_{name}") for name in ports}
        names |= {value: name for name, value in ports.items()}
        nodes = live_nodes(self.nodes, list(made.values()), lambda node: False)
        graph = Graph(nodes, tuple(self._types), tuple(made.values()))
        types = self.source.types | self._types
        return replace(
            self.source,
            graph=renamed(graph, names, ""),
            types={names.get(name, name): kind for name, kind in types.items()},
            constants={names.get(name, name): each for name, each in self.constants.items()},
        )

    def _feed_source(self) -> None:
        """Give the source a full cache's mask and positions, and its integers as int32."""
        decoder, at = self._decoder, self._views.batch
        for name, x in decoder.counters(self._step.batch, self._slots, self._step.chunk).items():
            self.add_constant(name, Tensor.of(x))
        self._cast(self._ports[IDS], decoder.ids)
        self._types |= {cache.past: at.type(cache.past) for cache in decoder.caches}
        for name in decoder.encoder_inputs:
            if at.type(name).dtype in FLOATS:
                self._types[name] = at.type(name)
            else:
                self._ports[name] = self.fresh(name)
                self._types[self._ports[name]] = at.type(name)._replace(dtype=DType.INT32)
                self._cast(self._ports[name], name)

    def _cast(self, port: str, name: str) -> None:
        self.add(Node("Cast", (port,), (name,), {"to": self.source.type(name).dtype}))

    def _is_placed(self, name: str, reader: Node) -> bool:
        """Say whether a node takes a value for where its tokens are, and not for a size or slot."""
        views = self._views
        if name not in views.counted or reader.outputs[0] not in views.data or views.grows(name):
            return False
        is_size = reader.op in _SIZED or any(map(views.grows, (*reader.inputs, *reader.outputs)))
        is_attention = reader.op == "Attention"
        return views.full.type(name).dtype in FLOATS or not (is_size or is_attention)

    def _input(self, node: Node, name: str, found: dict[str, Table]) -> str:
        if name in found and self._is_placed(name, node):
            return self._looked_up(found[name], name, node)
        if node.op == "Gather" and node.inputs[1] == name == self._decoder.ids:
            return self._ports[IDS]
        if node.qualified_op in _RANGING and name == node.inputs[0] and self._step.chunk > 1:
            return self._without_padding(name, node)
        if node.op == "CumSum" and self._is_mask(name):
            # ALiBi counts tokens. Counting slots would lose the digits that tell them apart.
            return self.op("Cast", self._visible, to=self._views.full.type(name).dtype)
        return name

    def _without_padding(self, name: str, reader: Node) -> str:
        """Zero the rows past `new_length`, which would widen a quantiser's range."""
        views, batch, chunk = self._views, self._step.batch, self._step.chunk
        if not (axes := views.token_axes(name)) or views.grows(name):
            return name
        kind, batch_axis = views.batch.type(name), views.batch_axis(name) or 0
        if batch_axis or not kind.is_static or views.full.shape(name)[axes[0]] != chunk:
            raise Unsupported(f"{reader} takes its range over a chunk's padding: use --chunk 1")
        shape = [size if axis in (0, axes[0]) else 1 for axis, size in enumerate(kind.dims)]
        counts = self.reshape(self._ports[NEW_LENGTH], [batch, 1])
        is_new = self.op("Greater", counts, self.constant(np.arange(chunk), DType.INT32))
        return self.op("Where", self.reshape(is_new, shape), name, self.constant(0, kind.dtype))

    def _is_mask(self, name: str) -> bool:
        while (node := self._producers.get(name)) and node.op in ("Cast", "Identity"):
            name = node.inputs[0]
        return name == self._decoder.mask

    def _looked_up(self, table: Table, name: str, reader: Node) -> str:
        """Return each sample's own rows, where the source had one set for the whole batch."""
        views, (batch, chunk) = self._views, (self._step.batch, self._step.chunk)
        shape, batch_axis = views.full.type(name).dims, views.batch_axis(name)
        added = 0
        if batch_axis is None and batch > 1:
            batch_axis = views.batch_axis(reader.outputs[0])
            added = len(views.full.shape(reader.outputs[0])) - len(shape)
            if batch_axis is None or reader.op not in BROADCASTS:
                raise Unsupported(
                    f"{reader} has one set of positions for a batch: use a batch of 1"
                )
        key = id(table), batch_axis, added
        if key not in self._made:
            shape, axis = (1,) * added + shape, batch_axis or 0
            rows = Tensor.of(table.rows.reshape(len(table.rows), -1))
            stored = self.constant(self._shared.setdefault((rows.type, rows.data), rows))
            if table.token_axis is None or chunk == 1:
                value = self.op("Gather", stored, self._ports[PAST_LENGTH])
                order = list(range(len(shape)))
            else:
                value = self.op("Gather", stored, self._positions)
                first = table.token_axis + added
                order = [first, *(at for at in range(len(shape)) if at != first)]
            value = self._as_batch(value, shape, order, axis)
            self._made[key] = value
        return self._made[key]

    def _as_batch(self, value: str, shape: tuple[int, ...], order: list[int], axis: int) -> str:
        """Turn samples of `shape`, whose axes are stored in `order`, into a batch on `axis`."""
        batch = self._step.batch
        sizes = {-1: batch} | {at: shape[at] for at in order}
        stored = [at for at, size in sizes.items() if size > 1]
        wanted = sorted(stored, key=lambda at: axis - 0.5 if at < 0 else at)
        if wanted != stored:
            value = self.reshape(value, [sizes[at] for at in stored])
            value = self.op("Transpose", value, perm=list(map(stored.index, wanted)))
        return self.reshape(value, [n * batch if at == axis else n for at, n in enumerate(shape)])

    def _check_positions(self, node: Node, found: dict[str, Table]) -> None:
        if places := _POSITION_INPUTS.get(node.qualified_op):
            positions, cosines = map(node.input, places)
            rows = self._views.full.shape(cosines)[0] if positions in found else None
            if isinstance(rows, int) and found[positions].rows.max() >= rows:
                raise past_the_positions(self._step.context, f"{node} has {rows}")

    @cached_property
    def _lengths(self) -> str:
        return self.reshape(self._ports[PAST_LENGTH], [self._step.batch, 1])

    @cached_property
    def _positions(self) -> str:
        offsets = self.constant(np.arange(self._step.chunk), DType.INT32)
        return self.op("Add", self._lengths, offsets)

    @cached_property
    def _visible(self) -> str:
        return self._visible_of(self._step.context)

    def _visible_of(self, length: int) -> str:
        """Return [B,length]: whether a slot holds a token. Sinks may follow the new tokens."""
        needed = self.constant(self._slots - 1 - np.arange(length), DType.INT32)
        return self.op("Greater", self._lengths, needed)

    def _visible_in(self, scores: str, axis: int) -> str:
        """Return the same in a shape that broadcasts to the scores, which may be [B*H,S,C]."""
        shape, batch = self._views.full.type(scores).dims, self._step.batch
        batch_axis = self._views.batch_axis(scores)
        key = shape, axis, batch_axis
        if key not in self._made:
            value = self._visible_of(shape[axis])
            sizes = {axis: shape[axis]}
            if batch_axis is not None:
                sizes[batch_axis] = batch * shape[batch_axis]
                if shape[batch_axis] > 1:
                    value = self.op(
                        "Gather", value, self.constant(np.arange(batch).repeat(shape[batch_axis]))
                    )
            self._made[key] = self.reshape(value, [sizes.get(at, 1) for at in range(len(shape))])
        return self._made[key]

    def _hiding(self, node: Node) -> Node:
        """Keep attention from the empty slots, and refuse whatever else would read them."""
        views = self._views
        reads = [name for name in node.reads() if name in views.data and views.grows(name)]
        if node.graphs and not views.counted.isdisjoint(node.reads()):
            raise Unsupported(
                f"{node} uses the past's length in a subgraph, where it is not followed"
            )
        if not reads or node.outputs[0] not in views.data:
            return node
        if node.qualified_op == "Softmax":
            scores = node.inputs[0]
            kind, axis = (
                views.full.type(scores),
                node.attrs.get("axis", -1 if self.opset > 12 else 1),
            )
            if kind.is_static and views.slot_axes(scores) == [axis := axis % len(kind.dims)]:
                self._weights.add(node.outputs[0])
                hidden = self.constant(_HIDDEN, kind.dtype)
                return node.replace(
                    (self.op("Where", self._visible_in(scores, axis), scores, hidden),)
                )
        elif node.qualified_op == "Attention" and not node.input(6):
            return self._masked(node)
        elif not self._weights.isdisjoint(reads):
            self._weights.update(filter(views.grows, node.outputs))
            if self._guards_empty_rows(node):
                return recast(node, "Identity", node.inputs[2:])
            if node.qualified_op in _PRODUCTS:
                return node
        mixes = node.qualified_op in _ACROSS or not views.grows(node.outputs[0])
        if mixes and node.qualified_op not in _PICKS:
            raise Unsupported(
                f"{node} reads across the cache, and gearsweep cannot hide the empty slots from "
                "it: export attention as Softmax, Attention or GroupQueryAttention"
            )
        return node

    def _guards_empty_rows(self, node: Node) -> bool:
        """PyTorch zeroes the weights of a token that sees none. Here each sees itself."""
        test = self._producers.get(node.inputs[0]) if node.op == "Where" else None
        return bool(test and test.op == "IsNaN" and test.inputs == node.inputs[2:])

    def _masked(self, node: Node) -> Node:
        """Join the empty slots to an Attention's own mask."""
        batch, mask = self._step.batch, node.input(3)
        if "mask" not in self._made:
            visible = self.reshape(self._visible, [batch, 1, 1, -1])
            shape = self.constant([batch, 1, self._step.chunk, self._step.context])
            self._made["mask"] = self.op("Expand", visible, shape)
        visible, dtype = self._made["mask"], self._views.full.type(mask).dtype
        if dtype == DType.BOOL:
            visible = self.op("And", visible, mask)
        elif mask:
            visible = self.op("Where", visible, mask, self.constant(-np.inf, dtype))
        return node.replace((*node.inputs[:3], visible, *node.inputs[4:]))

    def _new_rows(self, cache: Growing) -> str:
        views, name, context = self._views, cache.present, self._step.context
        shape = views.full.shape(name)
        if views.slot_axes(name) != [cache.axis] or shape[cache.axis] != context:
            raise Unsupported(
                f"output {name!r} is {views.full.type(name)} for {context} tokens, where a step "
                f"gear needs a row for each on axis {cache.axis}: export the whole cache"
            )
        while (node := self._producers[name]).op == "Identity":
            name = node.inputs[0]
        if node.op == "Concat" and node.inputs[:-1] == (cache.past,):
            return node.inputs[-1]
        return self.op("Slice", name, starts=[self._slots], ends=[context], axes=[cache.axis])

    def _last_logits(self) -> str:
        """Pick the last token's row before the head, which then has only that row to do."""
        views, name, (batch, chunk) = (
            self._views,
            self._decoder.logits,
            (self._step.batch, self._step.chunk),
        )
        if views.full.shape(name)[:2] != (1, chunk):
            raise Unsupported(
                f"output {name!r} is {views.full.type(name)}, with no row for each of {chunk} "
                "tokens, so the export takes one token only: use --chunk 1"
            )
        if chunk == 1:
            return self.reshape(name, [batch, -1])
        head: list[tuple[Node, str]] = []
        while (node := self._producers.get(name)) and (row := self._row_input(node)):
            head.append((node, name := row))
        starts = self.constant(np.arange(batch) * chunk - 1, DType.INT32)
        last = self.reshape(self.op("Add", self._ports[NEW_LENGTH], starts), [batch, 1])
        value = self.op("Gather", self.reshape(name, [batch * chunk, -1]), last)
        for node, row in reversed(head):
            inputs = tuple(value if each == row else each for each in node.inputs)
            self.add(node.replace(inputs, (value := self.fresh(node.outputs[0]),)))
        return self.reshape(value, [batch, -1])

    def _row_input(self, node: Node) -> str | None:
        """Return a node's one input of [B,S,width], if it treats each token alike and alone."""
        views = self._views
        varying = {name for name in node.inputs if name in views.data or name in views.counted}
        if node.qualified_op not in _BY_ROW or len(varying) != 1:
            return None
        row = varying.pop()
        others = [views.full.shape(name) for name in node.inputs if name != row]
        if "MatMul" in node.op:
            is_alike = row == node.inputs[0] and (node.domain or len(others[0]) == 2)
        else:
            is_alike = all(size == 1 for shape in others for size in shape[:-1])
        return row if is_alike and views.full.shape(row)[:-1] == (1, self._step.chunk) else None
