"""One GE operator, as the function that gives its meaning sees it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.ge import enums
from gearsweep_workers.ir.dtypes import DType, Shape, Type
from gearsweep_workers.ir.graph import GE_DOMAIN, Node
from gearsweep_workers.packing.recipes import Dims, inverse
from gearsweep_workers.specialise.specialiser import Specialiser


@dataclass(frozen=True, eq=False)
class GeNodeView:
    """Values are the names of ONNX values in `builder`, each in its origin format."""

    builder: Specialiser
    node: Node
    """The operator, with its default attributes filled in."""
    ports: Mapping[str, Sequence[int]]
    """The positions of each declared input's instances."""
    values: Sequence[str]
    data_format: str | None
    runs_conversions: bool
    """Whether a change of storage format is carried out, as in a file that is being checked."""
    producer: GeNodeView | None = field(repr=False)
    """The operator that computes this one's data, if it has a meaning."""

    # Arguments, by the names in the operator's signature.

    def inputs(self, name: str) -> list[str]:
        return [self.values[position] for position in self.ports.get(name, ())]

    def input(self, name: str) -> str:
        """Return an input, or the empty name where an optional one is left out."""
        return next(iter(self.inputs(name)), "")

    @property
    def x(self) -> str:
        return self.input("x")

    def __getitem__(self, attribute: str) -> Any:
        return self.node.attrs[attribute]

    def get(self, attribute: str, default: Any = None) -> Any:
        """Return an attribute that only some forms of an operator have."""
        return self.node.attrs.get(attribute, default)

    def ints(self, name: str) -> list[int]:
        """Return a constant input or, in a `D` form, the attribute that takes its place."""
        if name not in self.ports:
            value = self[name]
            rows = value if isinstance(value, tuple) else (value,)
            return [int(x) for row in rows for x in (row if isinstance(row, tuple) else (row,))]
        if not self.input(name):
            return []
        if not self.is_known(name):
            raise Unsupported(f"its input {name!r} is not a constant that the file holds")
        return [int(x) for x in self.builder.constants[self.input(name)].tolist()]

    def is_known(self, name: str) -> bool:
        if name not in self.ports:
            return True
        tensor = self.builder.constants.get(self.input(name))
        return tensor is not None and tensor.data is not None

    def sizes(self, name: str) -> str:
        """Return the same as an int64 list in the graph, where it need not be constant."""
        if self.is_known(name):
            return self.builder.constant(self.ints(name))
        return self.reshape(self.cast(self.input(name), DType.INT64), [-1])

    def dtype_attribute(self, name: str, default: int | None = None) -> int:
        if default and name not in self.node.attrs:
            return default
        if not (dtype := enums.to_onnx(enums.from_runtime(self[name]))):
            raise Unsupported(f"ONNX has no data type for its {name} of {self[name]}")
        return dtype

    # What is known of a value.

    def dtype(self, value: str) -> int:
        return self.builder.types[value].dtype

    def shape(self, value: str) -> Shape:
        shape = self.builder.types[value].shape
        if shape is None:
            raise Unsupported("the rank of an input is not known")
        return shape

    def rank(self, value: str) -> int:
        return len(self.shape(value))

    def dims(self, value: str, axes: slice = slice(None)) -> Dims:
        part = Type(shape=self.shape(value)[axes])
        if not part.is_static:
            raise Unsupported("it needs the sizes of its inputs, and some are open")
        return part.dims

    def count(self, value: str) -> int:
        return math.prod(self.dims(value))

    # Adding nodes.

    def op(self, op: str, *inputs: str, **arguments: Any) -> str:
        while inputs and not inputs[-1]:
            inputs = inputs[:-1]
        return self.builder.resolve(self.builder.op(op, *inputs, **arguments))

    def device_mask(self) -> str:
        """Return an output that is only for training, in a form that depends on the chip."""
        node, result = self.node, self.builder.fresh("mask")
        reason = "its output for training has a form that depends on the chip"
        self.builder.keep(
            Node(node.op, (self.values[0],), (result,), {}, node.name, GE_DOMAIN, doc=reason),
            [Type()],
        )
        return result

    def scalar(self, number: float, like: str) -> str:
        return self.builder.constant(number, self.dtype(like))

    def cast(self, value: str, dtype: int) -> str:
        return value and self.op("Cast", value, to=int(dtype))

    def like(self, name: str, other: str) -> str:
        """Return a parameter in the type of its data: GE keeps some in float32 beside float16."""
        return self.cast(self.input(name), self.dtype(other))

    def affine(self, value: str, scale: float, shift: float = 0) -> str:
        if scale != 1:
            value = self.op("Mul", value, self.scalar(scale, value))
        return self.op("Add", value, self.scalar(shift, value)) if shift else value

    def reshape(self, value: str, dims: Sequence[int]) -> str:
        if not value or self.builder.types[value].shape == tuple(dims):
            return value
        return self.op(
            "Reshape", value, shape=list(dims), **({"allowzero": 1} if 0 in dims else {})
        )

    def transpose(self, value: str, perm: Sequence[int]) -> str:
        return value if list(perm) == sorted(perm) else self.op("Transpose", value, perm=[*perm])

    def along(self, parameter: str, axis: int, data: str) -> str:
        """Shape a list of one number for each index of an axis, so that it broadcasts."""
        return self.reshape(parameter, [-1, *[1] * (self.rank(data) - 1 - axis % self.rank(data))])

    # Images. ONNX has them channels first.

    @property
    def axes(self) -> str:
        """The names of the data's axes, such as NHWC."""
        if self.data_format is None:
            raise Unsupported("neither its descriptors nor its attributes name its data's axes")
        return self.data_format

    @property
    def spatial_axes(self) -> list[int]:
        return channels_first(self.axes)[2:]

    def to_onnx_image(self, value: str) -> str:
        return self.transpose(value, channels_first(self.axes))

    def from_onnx_image(self, value: str) -> str:
        return self.transpose(value, inverse(channels_first(self.axes)))

    def spatial(self, name: str) -> list[int]:
        """Return a window's setting, which may be given for every axis, each spatial one or all."""
        given, axes = self.ints(name), self.spatial_axes
        if len(given) == len(self.axes):
            return [given[axis] for axis in axes]
        if len(given) not in (1, len(axes)):
            raise Unsupported(f"its {name} {given} do not fit data in {self.axes}")
        return given * (len(axes) // len(given))


def channels_first(axes: str) -> list[int]:
    """Return the permutation from a format such as HWCN to NCHW, or to NCDHW."""
    return [axes.index(axis) for axis in "NCDHWL" if axis in axes]
