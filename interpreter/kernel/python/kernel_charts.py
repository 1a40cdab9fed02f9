"""Reads the data of a matplotlib figure back out of it, in the form that E2B's clients call a chart."""

from __future__ import annotations

import importlib
import math
import re
from typing import Any, Callable, Dict

Chart = Dict[str, Any]

MAX_POINTS = 50_000
UNIT = re.compile(r"\s\((.*?)\)|\[(.*?)\]")


def describe_figure(figure: Any) -> Chart | None:
    charts = [_describe_axes(axes) for axes in figure.axes if axes.get_label() != "<colorbar>"]
    if len(charts) > 1:
        return {"type": "superchart", "title": figure.get_suptitle() or None, "elements": charts}
    return charts[0] if charts else None


def _describe_axes(axes: Any) -> Chart:
    chart: Chart = {"type": "unknown", "title": axes.get_title() or None, "elements": []}
    for read in _pie, _bars, _boxes, _scatter, _lines:
        found = read(axes)
        if found["elements"]:
            return {**chart, **found}
    return chart


def _of_type(artists: Any, name: str) -> list[Any]:
    return [artist for artist in artists if type(artist).__name__ == name]


def _number(value: Any) -> float | None:
    """Rounds away the error of matplotlib's own arithmetic. JSON has no NaN."""
    return float(f"{value:.15g}") if math.isfinite(value) else None


def _label(artist: Any, fallback: str) -> str:
    """Returns an artist's label, unless it is one that matplotlib has made up."""
    label = str(artist.get_label() or "_")
    return fallback if label.startswith("_") else label


def _axis_labels(x: Any, y: Any) -> Chart:
    labels: Chart = {}
    for name, axis in ("x", x), ("y", y):
        text = axis.get_label_text()
        unit = UNIT.search(text)
        labels[f"{name}_label"] = text or None
        labels[f"{name}_unit"] = unit[1] or unit[2] if unit else None
    return labels


def _category(axis: Any, position: float) -> str:
    """Returns the text of the tick that a bar or a box stands at, or else its position."""
    ticks = zip(axis.get_ticklocs(), axis.get_ticklabels())
    nearest = min(ticks, key=lambda tick: abs(tick[0] - position), default=None)
    is_named = _scale(axis) == "categorical" or type(axis.get_major_locator()).__name__ == "FixedLocator"
    return str(nearest[1].get_text()) if nearest and is_named else f"{position:g}"


def _scale(axis: Any) -> str:
    converter = type(axis.get_converter() if hasattr(axis, "get_converter") else axis.converter).__name__
    if "Date" in converter:
        return "datetime"
    return "categorical" if "Category" in converter else str(axis.get_scale())


def _value_reader(axis: Any) -> Callable[[float], object]:
    """Returns what turns a position on an axis into the value that was plotted there."""
    scale = _scale(axis)
    if scale == "datetime":
        to_date = importlib.import_module("matplotlib.dates").num2date
        return lambda position: to_date(position).replace(tzinfo=None).isoformat()
    if scale == "categorical":
        names = {tick: label.get_text() for tick, label in zip(axis.get_ticklocs(), axis.get_ticklabels())}
        return names.get
    return _number


def _pie(axes: Any) -> Chart:
    slices = [
        {"label": wedge.get_label(), "angle": round(float(abs(wedge.theta2 - wedge.theta1)), 4), "radius": wedge.r}
        for wedge in _of_type(axes.patches, "Wedge")
    ]
    return {"type": "pie", "elements": slices}


def _bars(axes: Any) -> Chart:
    """In a chart of horizontal bars too, x is the axis of the categories."""
    bars = []
    across, along = axes.xaxis, axes.yaxis
    for number, group in enumerate(_of_type(axes.containers, "BarContainer")):
        is_horizontal = group.orientation == "horizontal"
        across, along = (axes.yaxis, axes.xaxis) if is_horizontal else (axes.xaxis, axes.yaxis)
        for bar in group.patches[:1000]:
            position = bar.get_y() + bar.get_height() / 2 if is_horizontal else bar.get_x() + bar.get_width() / 2
            value = _number(bar.get_width() if is_horizontal else bar.get_height())
            bars.append({"label": _category(across, position), "group": _label(group, f"Group {number}"), "value": value})
    return {"type": "bar", "elements": bars, **_axis_labels(across, along)}


def _boxes(axes: Any) -> Chart:
    """boxplot leaves only lines: for each box, perhaps its outline, then two whiskers, two caps, a median and outliers."""
    lines = [line for line in axes.lines if _label(line, "") == ""]
    boxes = []
    for at in range(len(lines) - 5):
        low, high, low_cap, high_cap, median, outliers = (line.get_xydata() for line in lines[at : at + 6])
        if any(len(part) != 2 for part in (low, high, low_cap, high_cap, median)):
            continue
        across = 0 if low[0, 0] == low[1, 0] == high[0, 0] == high[1, 0] else 1
        along = 1 - across
        ends_at_caps = low[1, along] == low_cap[0, along] and high[1, along] == high_cap[0, along]
        if not ends_at_caps or low[0, across] != high[0, across] or lines[at + 5].get_linestyle() != "None":
            continue
        boxes.append(
            {
                "label": _category(axes.yaxis if across else axes.xaxis, low[0, across]),
                "min": _number(low[1, along]),
                "first_quartile": _number(low[0, along]),
                "median": _number(median[0, along]),
                "third_quartile": _number(high[0, along]),
                "max": _number(high[1, along]),
                "outliers": [_number(value) for value in outliers[:MAX_POINTS, along]],
            }
        )
    return {"type": "box_and_whisker", "elements": boxes, **_axis_labels(axes.xaxis, axes.yaxis)}


def _scatter(axes: Any) -> Chart:
    groups = _of_type(axes.collections, "PathCollection")
    return _points(axes, "scatter", [(_label(g, f"Dataset {i}"), g.get_offsets()) for i, g in enumerate(groups)])


def _lines(axes: Any) -> Chart:
    plotted = [line for line in axes.lines if line.get_transform() == axes.transData]  # not those of axhline
    return _points(axes, "line", [(_label(line, f"Line {i}"), line.get_xydata()) for i, line in enumerate(plotted)])


def _points(axes: Any, kind: str, series: list[tuple[str, Any]]) -> Chart:
    if not series or axes.name != "rectilinear" or sum(len(points) for _, points in series) > MAX_POINTS:
        return {"elements": []}
    read_x, read_y = _value_reader(axes.xaxis), _value_reader(axes.yaxis)
    chart: Chart = {"type": kind, **_axis_labels(axes.xaxis, axes.yaxis)}
    chart["elements"] = [
        {"label": label, "points": [(read_x(x), read_y(y)) for x, y in points.tolist() if _are_finite(x, y)]}
        for label, points in series
    ]
    for name, axis, read in ("x", axes.xaxis, read_x), ("y", axes.yaxis, read_y):
        chart[f"{name}_scale"] = _scale(axis)
        chart[f"{name}_ticks"] = [read(tick) for tick in axis.get_ticklocs()]
        chart[f"{name}_tick_labels"] = [label.get_text() for label in axis.get_ticklabels()]
    return chart


def _are_finite(*values: float | None) -> bool:
    return all(value is not None and math.isfinite(value) for value in values)
