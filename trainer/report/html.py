"""Renders sections as one HTML page that needs no network and runs no script."""

import base64
import io
from collections.abc import Sequence

import jinja2
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from trainer.report.sections import Plot, Section, format_cell

PAGE_PREFIX = "<!doctype html>\n<!-- A Hearsay report."
"""Identifies a page that a job wrote, and that a later run may therefore overwrite."""
BAR_GROUP_WIDTH = 0.8


def render_page(title: str, sections: Sequence[Section]) -> str:
    """Return the HTML page, with all text escaped and all plots embedded."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("trainer.report", ""), autoescape=True, trim_blocks=True
    )
    environment.filters |= {"cell": format_cell, "image": _render_data_url}
    return environment.get_template("page.html").render(title=title, sections=sections)


def _render_data_url(plot: Plot) -> str:
    figure = Figure((5, 3))
    figure.subplots_adjust(left=0.16, bottom=0.16, right=0.97, top=0.9)
    axes = figure.add_subplot(xlabel=plot.x_label, ylabel=plot.y_label)
    axes.spines[["top", "right"]].set_visible(False)
    if plot.kind == "bars":
        _plot_bars(axes, plot)
    else:
        _plot_lines(axes, plot)
    if len(plot.series) > 1:
        axes.legend(frameon=False, ncols=len(plot.series), loc="lower center", bbox_to_anchor=(0.5, 0.98))
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _plot_bars(axes: Axes, plot: Plot) -> None:
    bar_width = BAR_GROUP_WIDTH / len(plot.series)
    for index, (name, values) in enumerate(plot.series.items()):
        centers = np.arange(len(values)) - BAR_GROUP_WIDTH / 2 + (index + 0.5) * bar_width
        axes.bar(centers, np.array(values, float), bar_width, label=name)
    axes.set_xticks(range(len(plot.x)), plot.x, fontsize="small")


def _plot_lines(axes: Axes, plot: Plot) -> None:
    for name, values in plot.series.items():
        axes.plot(plot.x, np.array(values, float), marker=".", label=name)
    if plot.kind == "log_line":
        axes.set_xscale("log")
    elif all(isinstance(value, int) for value in plot.x):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
