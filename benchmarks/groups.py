"""The groups of cases, and running one."""

import re

import jax

from benchmarks import (
    bridge,
    convolution,
    mxnet_custom,
    neighbours,
    networks,
    operators,
    pytorch,
    report,
    scaling,
    solvers,
)
from benchmarks.race import Result, race

GROUPS = {
    group.__name__: group
    for group in (
        bridge.bridge,
        bridge.numba,
        solvers.solvers,
        pytorch.pytorch,
        mxnet_custom.mxnet,
        convolution.convolution,
        convolution.models,
        operators.activations,
        operators.pad,
        networks.networks,
        neighbours.neighbours,
        scaling.scaling,
        operators.operators,
    )
}


def run(group: str, match: re.Pattern[str]) -> list[Result]:
    print(f"\n{group}: {GROUPS[group].__doc__}")
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    results = []
    for case in GROUPS[group]():
        if match.search(case.name):
            results.append(race(group, case))
            print(report.line(results[-1]), flush=True)
    return results
