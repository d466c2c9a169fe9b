"""python -m benchmarks.chart RESULTS.json CHART.svg: the headline figures of a run of `benchmarks.speed`."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_PANELS = {"save": "Save, synced to disk", "load": "Load, warm cache", "pause": "Background pause"}
_OURS, _OTHERS, _LIMIT = "#1f6feb", "#9aa4af", "#d8dde3"
_STYLE: Any = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "chart"}


def _panel(axes: Axes, title: str, samples: dict[str, list[float]], rows: int) -> None:
    longest = max(map(max, samples.values()))
    names = sorted(samples, key=lambda name: min(samples[name]))
    for row, name in enumerate(names):
        values, is_ours = samples[name], name.startswith("resumable")
        color = _OURS if is_ours else _LIMIT if name.startswith(("plain", "a load")) else _OTHERS
        axes.barh(row, min(values), height=0.66, color=color)
        axes.plot([min(values), max(values)], [row, row], color="#24292f", linewidth=0.8)
        weight = "bold" if is_ours else "normal"
        axes.text(max(values) + 0.03 * longest, row, f"{min(values):.2f} s", va="center", weight=weight)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlim=(0, 1.35 * longest), ylim=(rows - 0.5, -0.5), xticks=[])
    axes.set_title(title, loc="left", weight="bold", fontsize=9.5)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def draw(run: dict[str, Any], path: Path) -> None:
    samples = {result["key"]: result["samples"] for result in run["results"]}
    with rc_context(_STYLE):
        figure = Figure(figsize=(9, 2.5), layout="constrained")
        for axes, (key, title) in zip(figure.subplots(1, len(_PANELS)), _PANELS.items(), strict=True):
            _panel(axes, title, samples[key], rows=max(len(samples[key]) for key in _PANELS))
        caption = f"{run['state']}. {run['machine']}. Bars are the fastest round; lines reach the slowest."
        figure.supxlabel(caption, fontsize=8, color="#57606a")
        figure.savefig(path, dpi=130, metadata={"Date": None} if path.suffix == ".svg" else None)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description="Draw the headline figures.")
    parser.add_argument("results", type=Path, help="what `python -m benchmarks.speed --json` wrote")
    parser.add_argument("chart", type=Path, help="an .svg or .png file")
    options = parser.parse_args(arguments)
    try:
        run = json.loads(options.results.read_text())
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {options.results}: {error}")
    if not _PANELS.keys() <= {result["key"] for result in run["results"]}:
        parser.error("the run must include the sections save, load and background")
    draw(run, options.chart)


if __name__ == "__main__":
    main()
