"""Time jaxops beside its peers. A ratio is the peer's time over ours, so higher is better."""

import argparse
import dataclasses
import json
import pathlib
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
from benchmarks.race import race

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


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="\n".join(f"{name:<12} {group.__doc__}" for name, group in GROUPS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("groups", nargs="*", metavar="group", help="by default, all of them")
    parser.add_argument("--match", type=re.compile, default="", help="a regex for cases' names")
    parser.add_argument("--output", type=pathlib.Path, default="benchmarks/results")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"no group {', '.join(unknown)}. Choose from {', '.join(GROUPS)}.")

    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    options.output.mkdir(parents=True, exist_ok=True)
    results = []
    for group in options.groups or GROUPS:
        print(f"\n{group}: {GROUPS[group].__doc__}")
        for case in GROUPS[group]():
            if options.match.search(case.name):
                results.append(race(group, case))
                print(report.line(results[-1]), flush=True)
        # After each group, so that a long run that is interrupted keeps its figures.
        records = list(map(dataclasses.asdict, results))
        (options.output / "results.json").write_text(json.dumps(records))

    ranked = list(map(report.line, report.worst_first(results)))
    print("\nThe worst ratios:", *ranked[:20], sep="\n")
    print("\nGeometric means, and the lowest ratio:", report.summary(results), sep="\n")
    (options.output / "worst_first.txt").write_text("\n".join(ranked) + "\n", encoding="utf-8")
    report.draw(results, options.output / "chart.png")
    print(f"\nwrote worst_first.txt, results.json and chart.png in {options.output}")


if __name__ == "__main__":
    main()
