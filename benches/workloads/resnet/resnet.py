"""Classifies a 224 by 224 picture with ResNet-18 on ONNX Runtime."""

import os
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy
import onnxruntime
from numpy.random import default_rng

OPTIONS = onnxruntime.SessionOptions()
# A guest has one CPU, so the host's run gets no more.
OPTIONS.intra_op_num_threads = 1
SESSION = onnxruntime.InferenceSession(Path(__file__).with_name("resnet18.onnx"), OPTIONS)


def handler(event: dict[str, int], context: object) -> dict[str, list[float]]:
    picture = default_rng(event["seed"]).random((1, 3, 224, 224), dtype=numpy.float32)
    [[scores]] = SESSION.run(None, {"picture": picture})
    best = scores.argsort()[:-6:-1]
    return {"classes": best.tolist(), "scores": scores[best].tolist()}
