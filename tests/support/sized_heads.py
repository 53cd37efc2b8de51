"""Small heads on one [1,4,h,w] image, each built for any size with that size baked in.

Many come in pairs that are the same graph at 20x20, and other functions at any other size.
"""

import math

import numpy as np
from onnx import TensorProto

from support.sized_graphs import Sized

END = 2**62
TABLE = np.random.default_rng(0).standard_normal((64, 4, 1)).transpose(1, 2, 0)


class Head(Sized):
    def cut(self, start, end=END, step=1, of="x"):
        return self.op("Slice", of, [start], [end], [3], [step])

    def top(self, count):
        self.op("TopK", "x", [count], axis=3)
        self.nodes[-1].output.append(f"ranks{len(self.nodes)}")
        return self.nodes[-1].output[0]

    def mean(self, of):
        return self.op("ReduceMean", of, [3])

    def sum(self, of="x"):
        return self.op("ReduceSum", of, [3])

    def float(self, of):
        return self.op("Cast", of, to=TensorProto.FLOAT)

    def columns(self):
        return self.op("Range", 0.0, float(self.w), 1.0)

    def pad(self, before, after):
        return self.op("Pad", "x", [0, 0, 0, before, 0, 0, 0, after])

    def join(self, *parts):
        return self.op("Concat", *parts, axis=3)

    def state(self, length):
        return self.weight(1, 4, 1, length).repeat(self.h, 2)

    def resized(self, of, height, width):
        return self.op("Resize", of, "", "", [1, 4, height, width], mode="linear")

    def halved(self):
        return self.op("Conv", "x", self.weight(4, 4, 3, 3), pads=[1] * 4, strides=[2, 2])

    def pool(self, op, width, stride, pad=0):
        window = {"kernel_shape": [1, width], "strides": [1, stride], "pads": [0, pad] * 2}
        return self.op(op, "x", **window)

    def scores(self):
        return self.op("MatMul", self.op("Transpose", "x", perm=[0, 1, 3, 2]), "x")

    def band(self, width):
        return self.op("Mul", self.scores(), np.tri(self.w) - np.tri(self.w, k=-width))

    def folded(self, *dims):
        parts = self.op("Reshape", "x", [1, 4, self.h, *dims])
        return self.op("ReduceMax", parts, [4], keepdims=0)

    def relu6(self, of):
        return self.op("Clip", of, 0.0, 6.0)


def built(head, height, width):
    network = Head(height, width)
    network.x = head(network)
    return network.model()


def waves(positions):
    return np.sin(positions * 0.3 ** np.arange(4).reshape(4, 1, 1))


# A golden result at another size shows what each of these does.
SETTLED = {
    "top fifth": lambda n: n.mean(n.top(n.w // 5)),
    "top four": lambda n: n.mean(n.top(4)),
    "top three tenths": lambda n: n.top(n.w * 3 // 10),
    "last tenth": lambda n: n.mean(n.cut(-(n.w // 10))),
    "last two": lambda n: n.mean(n.cut(-2)),
    "first quarter": lambda n: n.cut(0, n.w // 4),
    "first five": lambda n: n.cut(0, 5),
    "all but five": lambda n: n.cut(0, n.w - 5),
    "all but one": lambda n: n.cut(0, n.w - 1),
    "at most twenty": lambda n: n.cut(0, 20),
    "centre crop": lambda n: n.cut((n.w - 8) // 2, (n.w + 8) // 2),
    "five frames": lambda n: n.cut(0, END, n.w // 5),
    "every fourth": lambda n: n.cut(0, END, 4),
    "last column": lambda n: n.op("Gather", "x", [n.w - 1], axis=3),
    "column at a tenth": lambda n: n.op("Gather", "x", [n.w // 10], axis=3),
    "mean": lambda n: n.op("Div", n.sum(), float(n.w)),
    "sum over twenty": lambda n: n.op("Div", n.sum(), 20.0),
    "percentage": lambda n: n.op("Mul", n.sum(), 100 / n.w),
    "sum past a threshold": lambda n: n.op("Relu", n.op("Sub", n.sum(), 0.07 * n.w)),
    "peak's place": lambda n: n.op("Div", n.float(n.op("ArgMax", "x", axis=3)), n.w - 1.0),
    "first fifth masked": lambda n: n.op("Where", n.op("Less", n.columns(), n.w / 5), 0.0, "x"),
    "decay": lambda n: n.op("Mul", "x", n.op("Exp", n.op("Mul", n.columns(), -0.7 / n.w))),
    "first rows": lambda n: n.op("Add", "x", TABLE[..., : n.w]),
    "last rows": lambda n: n.op("Add", "x", TABLE[..., -n.w :]),
    "window of five": lambda n: n.band(5),
    "window of a quarter": lambda n: n.band(n.w // 4),
    "diagonal at a quarter": lambda n: n.op("Trilu", n.scores(), -(n.w // 4)),
    "mask of the input's size": lambda n: n.resized(n.halved(), n.h, n.w),
    "mask of a fixed size": lambda n: n.resized(n.halved(), 20, 20),
    "pool of the whole row": lambda n: n.pool("AveragePool", n.w, n.w),
    "adaptive pool": lambda n: n.pool("MaxPool", n.w // 5, n.w // 5),
    "pool of four": lambda n: n.pool("MaxPool", 4, 4),
    "padded by a tenth": lambda n: n.pad(n.w // 10, n.w // 10),
    "padded on the left to 64": lambda n: n.pad(64 - n.w, 0),
    "a quarter more zeros": lambda n: n.join("x", n.op("ConstantOfShape", [1, 4, n.h, n.w // 4])),
    "groups of four": lambda n: n.folded(-1, 4),
    "five groups": lambda n: n.folded(-1, n.w // 5),
    "a horizon of half": lambda n: n.op("Tile", n.mean("x"), [1, 1, 1, n.w // 2]),
    "boxes in pixels": lambda n: n.op(
        "Mul", n.mean("x"), np.reshape([n.w, n.h, n.w, n.h], (4, 1, 1)).astype(float)
    ),
    "a ratio to 160": lambda n: n.op("Mul", n.mean("x"), n.w * n.h / 160),
    "a fill of one over the size": lambda n: n.op("Add", "x", np.full(n.w, 1 / n.w)),
}

# No reading that gearsweep knows need fit these.
OTHERS = {
    "top by logarithm": lambda n: n.top(2 * math.ceil(math.log(n.w))),
    "padded to a multiple": lambda n: n.pad(0, -n.w % 8),
    "smoothed over a quarter": lambda n: n.pool("AveragePool", n.w // 4 | 1, 1, n.w // 8),
    "padded wide for a small kernel": lambda n: n.op(
        "Conv", n.pad(n.w // 5, n.w // 5), n.weight(4, 4, 1, 3)
    ),
    "waves that count back": lambda n: n.op("Add", "x", waves(np.arange(n.w)[::-1])),
    "waves over the length": lambda n: n.op("Add", "x", waves(np.arange(n.w) / n.w * 7)),
    "repeated up to sixty": lambda n: n.op("Tile", "x", [1, 1, 1, 60 // n.w]),
    "twenty strips": lambda n: n.op("Reshape", "x", [1, 4, 20, -1]),
    "a cache as long as its chunk": lambda n: n.cut(
        -20, of=n.join(n.op("Expand", n.mean("x"), [1, 4, n.h, 20]), "x")
    ),
    "halves of the top share": lambda n: n.cut(0, n.w // 10, of=n.top(n.w // 5)),
    "a fixed grid of half the size": lambda n: n.op(
        "GridSample", "x", np.linspace(-1, 1, n.w // 2 * 6).reshape(1, 3, -1, 2)
    ),
    "a horizon of a third": lambda n: n.op("Expand", n.mean("x"), [1, 4, n.h, n.w // 3]),
    "a Softmax scaled back": lambda n: n.op("Mul", n.op("Softmax", "x"), 0.37 * n.w),
    "a unit vector scaled back": lambda n: n.op(
        "Mul", n.op("Div", "x", n.op("ReduceL2", "x", [3])), math.sqrt(n.w / 3)
    ),
    "four samples": lambda n: n.op("Conv", "x", n.weight(4, 4, 1, 1), strides=[1, n.w // 4]),
    "the first tenth by index": lambda n: n.op("Gather", "x", np.arange(n.w // 10), axis=3),
    "normalised in twenty strips": lambda n: n.op(
        "Reshape", n.op("Softmax", n.op("Reshape", "x", [1, 4, 20, -1])), [1, 4, n.h, n.w]
    ),
    "five frames backwards": lambda n: n.cut(-1, -END, -(n.w // 5)),
    "a share inside a fixed piece": lambda n: n.cut(0, n.w // 5, of=n.join(n.state(8), "x")),
    "the newest twenty": lambda n: n.cut(-20, of=n.join(n.state(6), "x")),
    "a share regrouped across rows": lambda n: n.op(
        "Reshape", n.cut(0, n.w // 10 * 3), [1, 4, -1, n.w // 10 * 2]
    ),
    "a share averaged by a product": lambda n: n.op(
        "MatMul", n.cut(-(n.w // 5)), np.full((n.w // 5, 1), 5 / n.w)
    ),
    "a box filter": lambda n: n.op("Conv", "x", np.full((4, 4, 1, n.w // 4), 4 / n.w)),
    "a count for each output": lambda n: n.op("Div", n.sum(), np.full((4, 1, 3), float(n.w))),
    "a threshold in an attribute": lambda n: n.op("HardSigmoid", n.sum(), alpha=1 / n.w),
    "padded with the size": lambda n: n.op("Pad", "x", [0, 0, 0, 1] * 2, float(n.w)),
    "a quarter of the width": lambda n: n.op("Mul", "x", n.w / 4),
}

# These have one reading.
PLAIN = {
    "differences": lambda n: n.op("Sub", n.cut(1), n.cut(0, -1)),
    "differences to the baked end": lambda n: n.op("Sub", n.cut(1), n.cut(0, n.w - 1)),
    "both ends": lambda n: n.op("Gather", "x", [0, -1], axis=3),
    "odd columns": lambda n: n.cut(1, END, 2),
    "the best": lambda n: n.top(1),
    "top four for a dense layer": lambda n: n.op("MatMul", n.top(4), n.weight(4, 3)),
    "last five for a dense layer": lambda n: n.op("MatMul", n.cut(-5), n.weight(5, 3)),
    "sinusoids": lambda n: n.op("Add", "x", waves(np.arange(n.w))),
    "causal mask": lambda n: n.op("Mul", n.scores(), np.tri(n.w)),
    "causal padding": lambda n: n.op("Conv", n.pad(4, 0), n.weight(4, 4, 1, 5)),
    "skip connection": lambda n: n.op("Add", "x", n.resized(n.halved(), n.h, n.w)),
    "pyramid pool": lambda n: n.pool("MaxPool", 5, 1, 2),
    "copied axes": lambda n: n.op("Reshape", "x", [0, 1, -1, 0]),
    "an axis copied out of its order": lambda n: n.op(
        "Unsqueeze", n.op("Reshape", "x", [0, -1, 0]), [0]
    ),
    "norm with an epsilon": lambda n: n.op("Div", "x", n.op("Add", n.sum(n.op("Abs", "x")), 1e-6)),
}
