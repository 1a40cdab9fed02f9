"""Turns values and figures into results."""

from __future__ import annotations

import base64
import contextlib
import io
import json
import math
import os
import sys
from typing import Any

from kernel_channel import Channel, encode, shorten
from kernel_charts import describe_figure
from kernel_hooks import after_import

MAX_TEXT = 256 << 10
MAX_RESULT = 15 << 20
MAX_JSON = MAX_TABLE = 1000 << 10
MAX_ROWS, MAX_COLUMNS = 1000, 200

FORMS = {
    "html": "text/html",
    "markdown": "text/markdown",
    "svg": "image/svg+xml",
    "latex": "text/latex",
    "png": "image/png",
    "jpeg": "image/jpeg",
    "pdf": "application/pdf",
    "json": "application/json",
}


class Display:
    """Sends a cell's values and matplotlib's figures to the host."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        after_import("matplotlib", _draw_off_screen)
        after_import("matplotlib.pyplot", self._take_over_show)
        after_import("IPython.display", lambda module: setattr(module, "display", self.display))
        after_import("PIL.Image", lambda module: self._make_show_display(module.Image))
        after_import("plotly.basedatatypes", lambda module: self._make_show_display(module.BaseFigure))

    def display(self, *values: Any, raw: bool = False, **_options: object) -> None:
        """Shows each value as a result of the cell. If raw is set, a value has its forms by their MIME types."""
        for value in values:
            if raw:
                self.show_bundle(value, is_main=False)
            else:
                self.show(value, is_main=False)

    def show(self, value: object, is_main: bool) -> None:
        self._send(repr(value), _forms_of(value), is_main)

    def show_bundle(self, bundle: dict[str, object], is_main: bool) -> None:
        """Shows one result that has its forms by their MIME types."""
        forms = {}
        for name, mime_type in FORMS.items():
            with contextlib.suppress(TypeError, ValueError, RecursionError):
                forms[name] = _checked(name, bundle.get(mime_type))
        self._send(str(bundle.get("text/plain", "")), forms, is_main)

    def _send(self, text: str, forms: dict[str, object], is_main: bool) -> None:
        text = shorten(text, MAX_TEXT)
        if self._channel.in_forked_child():  # a child's frames would mix with the kernel's
            print(text)
            return
        result = {"isMain": is_main, "text": text}
        room = MAX_RESULT - len(encode(text))
        for name, form in forms.items():
            size = len(encode(form))
            if size <= room:
                result[name] = form
                room -= size
            else:
                print(f"[the result's {name} is left out: it has {size} bytes]", file=sys.stderr)
        self._channel.send("result", result)

    def show_figures(self) -> None:
        """Shows each open figure that has something in it, and closes all figures."""
        pyplot = sys.modules.get("matplotlib.pyplot")
        if pyplot is None:
            return
        try:
            for number in pyplot.get_fignums():
                figure = pyplot.figure(number)
                if figure.axes or figure.images or figure.texts or figure.lines or figure.artists:
                    self.display(figure)
        finally:
            pyplot.close("all")  # otherwise a figure that cannot be drawn would fail every later cell

    def discard_figures(self) -> None:
        if "matplotlib.pyplot" in sys.modules:
            sys.modules["matplotlib.pyplot"].close("all")

    def _make_show_display(self, kind: type) -> None:
        """Replaces a method show that would open a viewer or a browser."""
        setattr(kind, "show", lambda value, *_args, **_options: self.display(value))

    def _take_over_show(self, pyplot: Any) -> None:
        def show(*_args: object, **_options: object) -> None:
            """Shows each open figure as a result of the cell, and closes it."""
            self.show_figures()

        pyplot.show = show


def _draw_off_screen(matplotlib: Any) -> None:
    if "MPLBACKEND" not in os.environ and hasattr(matplotlib, "rcParams"):
        matplotlib.rcParams["backend"] = "agg"


def _is_a(value: object, module: str, name: str) -> bool:
    """Is like isinstance, but does not import the module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _forms_of(value: Any) -> dict[str, object]:
    """Returns the forms that a value has besides its text, by their names in a result."""
    if _is_a(value, "matplotlib.figure", "Figure"):
        return _forms_of_figure(value)
    if _is_a(value, "plotly.basedatatypes", "BaseFigure"):
        return {"html": value.to_html(full_html=False, include_plotlyjs="cdn"), "json": json.loads(value.to_json())}
    if isinstance(value, type):  # a class's _repr_ methods are for its instances
        return {}
    forms: dict[str, object] = {}
    bundle = _call(value, "_repr_mimebundle_", include=None, exclude=None)
    for name, mime_type in FORMS.items():
        form = bundle.get(mime_type) if isinstance(bundle, dict) else None
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            forms[name] = _checked(name, _call(value, f"_repr_{name}_") if form is None else form)
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        if isinstance(value, (dict, list)) and len(value) < MAX_JSON and len(encode(value)) <= MAX_JSON:
            forms.setdefault("json", value)
    if _is_a(value, "pandas", "Series"):
        value = value.to_frame()
    if _is_a(value, "pandas", "DataFrame"):
        forms["table"] = _tabulate(value)
    return forms


def _call(value: object, method: str, **arguments: object) -> object:
    """Calls one of IPython's _repr_ methods, and returns None if the value lacks the method or the method fails."""
    if not callable(getattr(type(value), method, None)):  # a proxy claims to have every attribute
        return None
    try:
        form = getattr(value, method)(**arguments)
    except NotImplementedError:
        return None
    except Exception as error:
        print(f"[{method} failed: {error!r}]", file=sys.stderr)
        return None
    return form[0] if isinstance(form, tuple) and form else form  # the rest is metadata


def _checked(name: str, form: Any) -> object:
    """Returns a form as the host expects it, or raises an error if the form has the wrong type."""
    if name in ("png", "jpeg", "pdf"):
        return base64.b64encode(base64.b64decode(form) if isinstance(form, str) else form).decode()
    if name == "json" and form is not None:
        return json.loads(encode(form))
    if isinstance(form, str):
        return form
    raise TypeError(name)


def _forms_of_figure(figure: Any) -> dict[str, object]:
    forms: dict[str, object] = {"png": _draw(figure)}
    with contextlib.suppress(Exception):  # a figure that cannot be read back is still a picture
        chart = describe_figure(figure)
        if chart is not None:
            forms["chart"] = json.loads(encode(chart))
    return forms


def _draw(figure: Any) -> str:
    """Returns a figure as a PNG in base64, and closes the figure."""
    image = io.BytesIO()
    try:
        figure.savefig(image, format="png", bbox_inches="tight")
    finally:
        if "matplotlib.pyplot" in sys.modules:
            sys.modules["matplotlib.pyplot"].close(figure)
    return base64.b64encode(image.getvalue()).decode()


def _tabulate(frame: Any) -> dict[str, object]:
    """Returns the start of a data frame as a table, within the limits on rows, columns and bytes."""
    start = frame.iloc[:MAX_ROWS, :MAX_COLUMNS]
    columns = [str(name) for name in start.columns]
    labels: list[tuple[object, ...]] = [()] * len(start)
    if frame.index.names != [None] or not _is_a(frame.index, "pandas", "RangeIndex"):
        columns = ["index" if name is None else str(name) for name in frame.index.names] + columns
        labels = [label if frame.index.nlevels > 1 else (label,) for label in start.index]
    columns = [name[:256] for name in columns]
    rows = []
    room = MAX_TABLE - len(encode(columns))
    for label, values in zip(labels, start.itertuples(index=False, name=None)):
        row = [_plain(value) for value in label + values]
        room -= len(encode(row)) + 2
        if room < 0:
            break
        rows.append(row)
    return {"columns": columns, "rows": rows, "totalRows": len(frame)}


def _plain(value: Any) -> object:
    """Returns one value of a data frame as a JSON scalar."""
    pandas = sys.modules["pandas"]
    if pandas.api.types.is_scalar(value) and pandas.isna(value):
        return None
    if _is_a(value, "numpy", "generic"):
        value = value.item()
    if isinstance(value, (bool, int, str)) or isinstance(value, float) and math.isfinite(value):
        return value
    return str(value)
