"""The calls of the operator classes that are recorded from MXNet."""

from typing import NamedTuple

import numpy as np


def uneven(*shape, dtype="float32", phase=0):
    return (2 * np.sin(1.7 * np.arange(np.prod(shape)) + phase + 0.3)).reshape(shape).astype(dtype)


def cotangent(position, output):
    return uneven(*output.shape, dtype=output.dtype, phase=5 + position)


class Call(NamedTuple):
    op_type: str
    inputs: list
    differentiated: int = 1
    """How many of the inputs, from the first, get a gradient."""
    keywords: dict | None = None
    aux: list | None = None
    is_train: bool = True


X = uneven(4, 3)
STATE = [uneven(3, phase=1), np.float32([3])]
DENSE = [X, uneven(2, 3, phase=1), uneven(2, phase=2)]
WITNESS = Call(
    "witness",
    [X, np.int32([1, 2])],
    keywords={"flag": False, "size": (1, 2), "rate": 1e-7, "absent": None, "name": "layer"},
    aux=[np.float32([0])],
)

CALLS = {
    "softmax head": Call("softmax_head", [X, np.float32([2, 0, 1, 1])]),
    "softmax head, integer labels": Call("softmax_head", [X, np.int32([1, 2, 0, 1])]),
    "weighted logistic": Call(
        "weighted_logistic", [X, np.float32(uneven(4, 3, phase=2) > 0)], 2, {"positive": 3.5}
    ),
    "dense": Call("dense", DENSE, 3),
    "dense, frozen weights": Call("dense", DENSE, 1),
    "several outputs": Call("summary", [X], keywords={"scales": (2, 0.5)}),
    "running mean, training": Call("centre", [X], keywords={"momentum": 0.75}, aux=STATE),
    "running mean, inference": Call("centre", [X], aux=STATE, is_train=False),
    "state on self": Call("swish", [X]),
    "state on self, float64": Call("swish", [uneven(5, dtype="float64")]),
    "dropout, inference": Call("dropout", [X], is_train=False),
    "witness, training": WITNESS,
    "witness, inference": WITNESS._replace(is_train=False),
}
