"""Writes ResNet-18, with seeded random weights and its normalisation folded away."""

import math

import numpy
import onnx
from onnx import helper, numpy_helper

draw = numpy.random.default_rng(1)
nodes: list[object] = []
weights: list[object] = []


def node(kind: str, *inputs: str, **attributes: object) -> str:
    nodes.append(helper.make_node(kind, inputs, [f"n{len(nodes)}"], **attributes))
    return f"n{len(nodes) - 1}"


def weight(*shape: int) -> str:
    # Sixteen levels, so that 47 MB of them fit in a function's zip.
    values = (draw.integers(0, 16, shape) - 7.5) / (4 * math.sqrt(math.prod(shape[1:])))
    weights.append(numpy_helper.from_array(values.astype(numpy.float32), f"w{len(weights)}"))
    return f"w{len(weights) - 1}"


def convolve(source: str, before: int, after: int, size: int, stride: int) -> str:
    kernel = weight(after, before, size, size)
    return node("Conv", source, kernel, strides=[stride] * 2, pads=[size // 2] * 4)


def block(source: str, before: int, after: int) -> str:
    stride = after // before
    inner = node("Relu", convolve(source, before, after, 3, stride))
    shortcut = source if stride == 1 else convolve(source, before, after, 1, stride)
    return node("Relu", node("Add", convolve(inner, after, after, 3, 1), shortcut))


last = node("Relu", convolve("picture", 3, 64, 7, 2))
last = node("MaxPool", last, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
for before, after in [(64, 64), (64, 128), (128, 256), (256, 512)]:
    last = block(block(last, before, after), after, after)
last = node("Gemm", node("Flatten", node("GlobalAveragePool", last)), weight(1000, 512), transB=1)

picture = helper.make_tensor_value_info("picture", onnx.TensorProto.FLOAT, [1, 3, 224, 224])
scores = helper.make_tensor_value_info(last, onnx.TensorProto.FLOAT, [1, 1000])
graph = helper.make_graph(nodes, "resnet18", [picture], [scores], weights)
opsets = [helper.make_opsetid("", 17)]
onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), "resnet18.onnx")
