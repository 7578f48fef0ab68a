"""What every chart shares."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's palette, which most colour-blind readers can tell apart.
COLOURS = {
    **dict.fromkeys(("open", "stock"), "#D55E00"),
    **dict.fromkeys(("isolate", "salted"), "#777777"),
    "selective": "#E69F00",
    "default": "#0072B2",
}


def new_figure(
    columns: int = 1, width: float = 6.4, height: float = 3.6
) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(width * columns, height), layout="constrained")
    panels = list(figure.subplots(1, columns, squeeze=False)[0])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def grouped_bars(
    axes: Axes,
    groups: Sequence[str],
    series: Mapping[str, Sequence[float]],
    spreads: Mapping[str, Sequence[float]] | None = None,
) -> None:
    width = 0.8 / len(series)
    for number, (name, values) in enumerate(series.items()):
        places = np.arange(len(groups)) + (number - (len(series) - 1) / 2) * width
        errors = spreads[name] if spreads else None
        axes.bar(places, values, width, yerr=errors, label=name, color=COLOURS.get(name))
    axes.set_xticks(range(len(groups)), groups)


def inline_svg(figure: Figure) -> str:
    text = io.StringIO()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    svg = text.getvalue()
    return svg[svg.index("<svg") :]
