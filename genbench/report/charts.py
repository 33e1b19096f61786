"""Draws a Chart block with matplotlib, as SVG that stands inside a page."""

import io
import math
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree

from genbench.report import blocks
from genbench.report.markdown import CONTROL

if TYPE_CHECKING:
    from matplotlib.axes import Axes

INK, SOFT, RULE, GREY = "#17202b", "#5a6675", "#dfe4ea", "#7d93b0"
LINE_COLOURS = ("#1f62d0", "#d55e00", "#00876c", "#a64d9c", SOFT)
TONES = {"pass": "#14733f", "ungated": "#8a5c00", "fail": "#b42318", "incomplete": "#6b3fb0", "soft": GREY}
STYLE: dict[str, Any] = {
    "figure.figsize": (7.8, 4.4),
    "figure.dpi": 72,  # so that a point is one unit of the SVG
    "figure.subplot.left": 0.14,
    "figure.subplot.right": 0.97,
    "figure.subplot.bottom": 0.14,
    "figure.subplot.top": 0.96,
    "font.size": 11,
    "text.color": INK,
    "text.parse_math": False,
    "svg.fonttype": "none",  # text stays text, in the page's own font
    "svg.hashsalt": "genbench",  # else every drawing has new ids
    "axes.edgecolor": RULE,
    "axes.labelcolor": SOFT,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.xmargin": 0.08,
    "axes.ymargin": 0.08,
    "grid.color": RULE,
    "xtick.color": RULE,
    "xtick.labelcolor": SOFT,
    "ytick.labelcolor": SOFT,
    "ytick.left": False,
    "legend.frameon": False,
    "legend.fontsize": 10,
    "date.converter": "concise",
} | {f"axes.spines.{side}": False for side in ("left", "right", "top")}
LOG_ABOVE = 30  # the ratio of the largest value to the smallest
MAX_THREES_RATIO = 1e4  # on a longer log axis, ticks at 3, 30 and 300 too would touch
MIN_SAMPLES = 10  # for a chart of them: of fewer, the figures beside it say as much
MAX_DOTS = 400
MAX_LABEL = 30  # characters
BINS = 24
DAY_S = 86_400
# Where a point's label may stand, best first: its offset in points, and its end that lies there.
LABEL_PLACES = [(8, 0, "left"), (-8, 0, "right"), (0, 13, "center"), (0, -13, "center")]
LABEL_PLACES += [(across, up, end) for up in (9, -9) for across, _, end in LABEL_PLACES[:2]]


def svg(chart: blocks.Chart) -> str:
    """Return the drawing, which is the same bytes for the same chart."""
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # the browser's fonts have them
        figure = Figure()
        _draw(chart, figure.subplots())
        # The legend lies under the axes, so only then is the slower search for the drawing's edges needed.
        edges = "tight" if any(line.label for line in chart.lines) else None
        figure.savefig(drawn := io.BytesIO(), format="svg", bbox_inches=edges, transparent=True)
    return _inline(ElementTree.fromstring(drawn.getvalue()), chart)


def _draw(chart: blocks.Chart, axes: "Axes") -> None:
    per_x = DAY_S if chart.x.scale == "date" else 1  # matplotlib counts days
    for line in filter(lambda line: line.pairs, chart.lines):
        xs, ys = zip(*thinned(line.pairs), strict=True)
        pattern = {"solid": "-", "dashed": "--", "dots": ".", "bar": "-"}[line.style]
        width: dict[str, Any] = (
            {"linewidth": 11, "solid_capstyle": "butt", "zorder": 3}
            if line.style == "bar"
            else {"linewidth": 2}
        )
        colour = LINE_COLOURS[line.colour % len(LINE_COLOURS)]
        axes.plot([x / per_x for x in xs], ys, pattern, color=colour, markersize=7, clip_on=False, **width)
    for number, point in enumerate(chart.points):
        x, colour = point.x / per_x, TONES.get(point.tone, LINE_COLOURS[0])
        for ends in (point.x_span and (point.x_span, [point.y] * 2), point.y_span and ([x, x], point.y_span)):
            if ends:
                axes.plot(*ends, color=GREY, alpha=0.6, linewidth=1)
        look: dict[str, Any] = {"ms": 5, "mew": 0, "alpha": 0.55} if point.small else {"ms": 9, "mew": 1.5}
        fill = "white" if point.hollow else colour
        axes.plot(x, point.y, "o", color=colour, mfc=fill, gid=f"point-{number}", zorder=3, **look)
    if chart.histogram:
        _count(chart, axes)
    mark: dict[str, Any] = {"color": TONES["ungated"], "linestyle": "--", "linewidth": 1}
    for row, (text, value) in enumerate(chart.x.marks, 1):
        axes.axvline(value / per_x, **mark)
        at, frame = (value / per_x, 1), axes.get_xaxis_transform()
        axes.annotate(_clean(text), at, (-3, -12 * row), frame, "offset points", ha="right")
    for text, value in chart.y.marks:
        axes.axhline(value, **mark)
        axes.annotate(_clean(text), (0, value), (4, -12), axes.get_yaxis_transform(), "offset points")
    _scale(axes, "x", chart.x)
    _scale(axes, "y", chart.y, counts=bool(chart.histogram))
    _label_points(chart.points, axes, per_x)
    drawn = zip(axes.lines, (line for line in chart.lines if line.pairs), strict=False)
    if named := {handle: _clean(line.label) for handle, line in drawn if line.label}:
        axes.legend(named, named.values(), loc="upper left", bbox_to_anchor=(0, -0.15), ncols=2)


def thinned(pairs: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """The highest of each stretch stands for it, so that thinning never hides a stall."""
    size = math.ceil(len(pairs) / MAX_DOTS)
    return [max(pairs[at : at + size], key=lambda pair: pair[1]) for at in range(0, len(pairs), size)]


def _count(chart: blocks.Chart, axes: "Axes") -> None:
    import numpy as np

    low, high = min(chart.histogram), max(chart.histogram)
    if high - low <= 1e-6 * abs(high):
        low, high = low - (abs(low) or 1) / 10, high + (abs(high) or 1) / 10
    edges = (np.geomspace if _is_log(chart.x, low, high) else np.linspace)(low, high, BINS + 1)
    axes.hist(chart.histogram, list(edges), color=LINE_COLOURS[0], edgecolor="white")


def _is_log(axis: blocks.Axis, low: float, high: float) -> bool:
    return axis.scale in ("auto", "zero-or-log") and low > 0 and high > LOG_ABOVE * low


def _scale(axes: "Axes", side: str, axis: blocks.Axis, counts: bool = False) -> None:
    from matplotlib import ticker

    ruler, (low, high) = getattr(axes, f"{side}axis"), getattr(axes.dataLim, f"interval{side}")
    is_log = _is_log(axis, low, high)
    ruler.set_label_text(_clean(f"{axis.label}, log scale" if is_log else axis.label))
    if axis.scale == "date":
        ruler.axis_date()
        return
    if axis.scale == "count":
        axes.set(
            **{f"{side}lim": (high + 0.7, low - 0.7), f"{side}ticks": range(round(low), round(high) + 1)}
        )
    elif is_log:
        axes.set(**{f"{side}scale": "log"})
        ruler.set_major_locator(ticker.LogLocator(subs=(1, 3) if high < MAX_THREES_RATIO * low else (1,)))
        ruler.set_minor_locator(ticker.NullLocator())
    else:
        ruler.set_major_locator(ticker.MaxNLocator(7, steps=[1, 2, 5, 10], integer=counts))
        if axis.scale != "auto":
            axes.set(**{f"{side}lim": (0, 1.08 * high if high > 0 else 1)})
    ruler.set_major_formatter(lambda value, _: f"{value:,.10f}".rstrip("0").rstrip("."))


def _label_points(points: Sequence[blocks.Point], axes: "Axes", per_x: float) -> None:
    """Each label goes in the first free place beside its point, or is left to the hover text."""
    from matplotlib.transforms import Bbox

    axes.autoscale_view()
    centres = [axes.transData.transform((point.x / per_x, point.y)) for point in points]
    taken = [Bbox.from_bounds(x - 5, y - 5, 10, 10) for x, y in centres]
    for point in filter(lambda point: point.label, points):
        text = point.label if len(point.label) <= MAX_LABEL else f"\u2026{point.label[1 - MAX_LABEL :]}"
        for across, up, end in LABEL_PLACES:
            at = (point.x / per_x, point.y)
            label = axes.annotate(
                _clean(text), at, (across, up), "data", "offset points", ha=end, va="center"
            )
            box = label.get_window_extent()
            inside = box.x0 >= axes.bbox.x0 and box.x1 <= axes.figure.bbox.x1 and box.y0 >= axes.bbox.y0
            if inside and not box.count_overlaps(taken):
                taken.append(box)
                break
            label.remove()


def _clean(text: str) -> str:
    return CONTROL.sub(" ", text)


def _inline(root: ElementTree.Element, chart: blocks.Chart) -> str:
    """Give the points their hover texts, and take out what only a file of its own needs."""
    for element in list(root.iter()):
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {name.rpartition("}")[2]: value for name, value in element.attrib.items()}
        kind, _, number = (element.attrib.pop("id", "") if element.tag == "g" else "").partition("-")
        if kind == "point" and (hint := chart.points[int(number)].hint):
            ElementTree.SubElement(element, "title").text = _clean(hint)
    root[:] = [element for element in root if element.tag != "metadata"]
    root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": _clean(chart.title)}
    return ElementTree.tostring(root, "unicode")
