"""Time jaxops beside its peers. A ratio is the peer's time over ours, so higher is better."""

import argparse
import dataclasses
import json
import multiprocessing
import pathlib
import re
from concurrent.futures import ProcessPoolExecutor

from benchmarks import report
from benchmarks.groups import GROUPS, run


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

    options.output.mkdir(parents=True, exist_ok=True)
    results = []
    for group in options.groups or GROUPS:
        # A new process, because what earlier groups leave behind slows PyTorch by a third.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results += process.submit(run, group, options.match).result()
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
