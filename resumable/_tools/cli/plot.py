"""`resumable plot`: one panel for each history."""

from __future__ import annotations

import io
import math
import warnings
from typing import Any

import numpy as np

from ..._foreign.natural import unfolded
from ..._format.snapshot import Snapshot
from ..._metrics import saved_steps
from ..._report import abridge, printable
from ..._storage import Location
from ..weights.choosing import UsageError
from ..weights.parts import parts
from .histories import Series, histories
from .text import clipped, count

_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")
_MOST_PANELS = 24
_SMOOTH_FROM = 300
_LINE, _MARK = "#1f6fb2", "#c8372d"


def draw(snapshot: Snapshot, target: Location, *, everything: bool) -> str:
    kind = target.name.rpartition(".")[2].lower()
    if kind not in _FORMATS:
        raise UsageError(f"Cannot tell the kind of picture from {target}. End its name in .png, .svg or .pdf.")
    series = histories(
        parts(unfolded(snapshot, with_unchanged=False)), everything=everything, steps=saved_steps(snapshot)
    )
    if not series:
        raise UsageError(f"{snapshot.name} holds no history to draw. Record one with state.log(loss=...).")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UsageError("Drawing needs matplotlib. Install it with: pip install matplotlib") from None
    drawn = series[:_MOST_PANELS]
    columns = min(len(drawn), 2 if len(drawn) <= 4 else 3)
    rows = math.ceil(len(drawn) / columns)
    figure = Figure(figsize=(max(6.4, 4.8 * columns), 3.2 * rows + 0.4), layout="constrained")
    figure.suptitle(printable(snapshot.name)[-70:], parse_math=False, fontsize=10, color="dimgray")
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A glyph that the font lacks.
        for index, one in enumerate(drawn, 1):
            _draw_panel(figure.add_subplot(rows, columns, index), one)
        figure.savefig(picture, format=kind, dpi=120)
    with target.create(size=picture.tell(), durable=False) as write:
        write(picture.getvalue())
    left = f" {len(series) - len(drawn):,} more did not fit." if len(drawn) < len(series) else ""
    return f"Drew {abridge([one.name for one in drawn])} in {target}.{left}"


def _draw_panel(axes: Any, series: Series) -> None:
    x = np.arange(len(series.values)) if series.steps is None else series.steps
    finite = np.abs(series.values) < 1e300  # Beyond that, matplotlib's ticks overflow.
    y, long = np.where(finite, series.values, np.nan), len(x) >= _SMOOTH_FROM
    axes.plot(x, y, color=_LINE, linewidth=1 if long else 1.6, alpha=0.3 if long else 1, marker="." * (len(x) <= 60))
    if long:
        axes.plot(*([share.mean() for share in np.array_split(v, 100)] for v in (x, y)), color=_LINE, linewidth=1.6)
    if not finite.all():
        edge = axes.get_xaxis_transform()
        axes.plot(x[~finite], np.full((~finite).sum(), 0.97), "x", color=_MARK, transform=edge, label="not finite")
        axes.legend(fontsize=8, framealpha=1)
    if finite.any() and 0 < 1000 * np.nanmin(y) < np.nanmax(y) and np.nanmedian(y) < np.nanmax(y) / 20:
        axes.set_yscale("log")
    axes.set_title(clipped(printable(series.name), 40), loc="left", parse_math=False, fontweight="bold", fontsize=11)
    axes.set_title(f"last {series.values[-1]:.4g}", loc="right", fontsize=9, color="dimgray")
    cut = f" (the first {len(x):,} of {count(series.length, 'slot')})" if len(x) < series.length else ""
    axes.set_xlabel(("record" if series.steps is None else "step") + cut)
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
