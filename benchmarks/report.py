"""Results as tables, and as a chart."""

import collections
import math
import pathlib
import statistics
from collections.abc import Callable, Sequence

from benchmarks.race import FLOOR, OURS, Result


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.3g} µs" if seconds < 0.9995e-3 else f"{seconds * 1e3:.4g} ms"


def line(result: Result) -> str:
    """The ratio to the fastest peer, our time, each ratio, then ours and the first peer's costs."""
    parts = [_duration(result.seconds[OURS])]
    parts += [f"{name} {ratio:.2f}x" for name, ratio in result.peers.items()]
    if FLOOR in result.ratios:
        parts.append(f"{1 / result.ratios[FLOOR]:.2f} floors")
    shown = [name for name in result.compile_seconds if name != FLOOR][:2]
    if shown:
        seconds = (f"{result.compile_seconds[name]:.2f}" for name in shown)
        megabytes = (f"{result.temporary_bytes[name] / 1e6:.1f}" for name in shown)
        parts += [f"compile {' vs '.join(seconds)} s", f"temporary {' vs '.join(megabytes)} MB"]
    return f"{result.ratio:7.2f}x  {result.name}: {', '.join(parts)}"


def worst_first(results: Sequence[Result]) -> list[Result]:
    return sorted((r for r in results if r.peers), key=lambda result: result.ratio)


def _grouped(results: Sequence[Result], key: Callable[[Result], str]) -> dict[str, list[Result]]:
    groups = collections.defaultdict(list)
    for result in results:
        if result.peers:
            groups[key(result)].append(result)
    return groups


def summary(results: Sequence[Result]) -> str:
    """Geometric means for each family and group, with the lowest ratio in brackets."""
    families = _grouped(results, lambda result: f"{result.group}: {result.family}")
    lines = []
    for name, members in (*families.items(), *_grouped(results, lambda r: r.group).items()):
        columns = collections.defaultdict(list)
        for result in members:
            for peer, ratio in {"fastest peer": result.ratio, **result.peers}.items():
                columns[peer].append(ratio)
        means = [
            f"{p} {statistics.geometric_mean(r):.2f}x ({min(r):.2f})" for p, r in columns.items()
        ]
        lines.append(f"{name:<46} {', '.join(means)}")
    return "\n".join(lines)


def draw(results: Sequence[Result], path: pathlib.Path) -> None:
    """A row for each group and peer: a dot for each case, and a bar at their geometric mean."""
    from matplotlib.figure import Figure

    rows = collections.defaultdict(list)
    for result in results:
        for peer, ratio in result.peers.items():
            rows[f"{result.group} against {peer}"].append(ratio)
    figure = Figure((9, 1.2 + 0.38 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for y, ratios in enumerate(rows.values()):
        spread = [y + 0.25 * math.sin(2.4 * i) for i in range(len(ratios))]
        axes.scatter(
            ratios, spread, 12, ["C0" if r >= 1 else "C3" for r in ratios], alpha=0.5, lw=0
        )
        axes.vlines(statistics.geometric_mean(ratios), y - 0.38, y + 0.38, "black")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(rows)), list(rows))
    axes.invert_yaxis()
    axes.set_xlabel("the peer's time over jaxops' (bars are geometric means)")
    figure.savefig(path, dpi=110)
