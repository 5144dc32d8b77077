"""Write recorded.json from the real MXNet.

With `mxnet==1.9.1` and `numpy==1.23.5` installed, run `python tests/mxnet_compat/record.py`.
"""

import importlib
import inspect
import json
import pathlib

import mxnet as mx
from calls import CALLS, cotangent
from expressions import LINES, encode, evaluate


def record(call, seen):
    seen.clear()
    inputs, aux = (
        [mx.nd.array(x, dtype=x.dtype) for x in xs] for xs in (call.inputs, call.aux or [])
    )
    for x in inputs[: call.differentiated]:
        x.attach_grad()
    with mx.autograd.record(train_mode=call.is_train):
        result = mx.nd.Custom(*inputs, *aux, op_type=call.op_type, **call.keywords or {})
    outputs = result if isinstance(result, list) else [result]
    seeds = [mx.nd.array(cotangent(i, y), dtype=y.dtype) for i, y in enumerate(outputs)]
    forward = encode([result, aux])  # Now, since a backward may write over them.
    mx.autograd.backward(outputs, seeds, train_mode=call.is_train)
    mx.nd.waitall()
    gradients = [x.grad for x in inputs[: call.differentiated]]
    return {"results": [*forward, encode(gradients)], "seen": dict(seen)}


def functions_of(owner):
    return [name for name, _ in inspect.getmembers(owner, inspect.isfunction) if name[0] != "_"]


def main():
    assert mx.__version__ == "1.9.1"
    classes = importlib.import_module("classes")  # After mxnet, which it then uses.
    records = {name: record(call, classes.seen) for name, call in CALLS.items()}
    records.update({line: evaluate(line, mx) for line in LINES})
    owners = {"nd": mx.nd, "NDArray": mx.nd.NDArray, "sparse": mx.nd.sparse}
    records["names"] = {name: functions_of(owner) for name, owner in owners.items()}
    rows = [f"{json.dumps(k)}:{json.dumps(v, separators=(',', ':'))}" for k, v in records.items()]
    pathlib.Path(__file__).with_name("recorded.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    main()
