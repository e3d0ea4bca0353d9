"""Plots for a page, each as an address that holds the picture itself."""

import base64
import io
import warnings
from collections.abc import Callable

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

INK, BLUE, GREEN = "#7d8890", "#3d7fc4", "#2a9d80"
_STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 11}
_COLOURS = ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color")


def picture(draw: Callable[[Axes], None], across: str) -> str:
    with rc_context(_STYLE | dict.fromkeys(_COLOURS, INK)), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
        figure = Figure(figsize=(6.4, 3.2), layout="constrained")
        axes = figure.subplots()
        draw(axes)
        axes.set_xlabel(across)
        figure.legend(frameon=False, loc="outside upper center", ncols=4)
        figure.savefig(drawn := io.BytesIO(), format="svg", transparent=True)
    return f"data:image/svg+xml;base64,{base64.b64encode(drawn.getvalue()).decode()}"
