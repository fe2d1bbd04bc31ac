"""The benchmark's chart."""

import matplotlib
from matplotlib.figure import Figure

_COLOURS = ("#0072b2", "#e69f00", "#999999")


def draw(speeds, columns, machine, path):
    """Draw `speeds[program][column]` as bars that start at jit's speed."""
    figure = Figure(figsize=(8, 1.2 + 0.42 * len(speeds)), layout="constrained")
    axes, height = figure.subplots(), 0.84 / len(columns)
    for place, (column, colour) in enumerate(zip(columns, _COLOURS)):
        rows = {row: found[column] for row, found in enumerate(speeds.values()) if column in found}
        if rows:
            centres = [row + (place - (len(columns) - 1) / 2) * height for row in rows]
            axes.barh(centres, [speed - 1 for speed in rows.values()], height, left=1, color=colour, label=column)
            for centre, speed in zip(centres, rows.values()):
                axes.text(max(speed, 1) * 1.04, centre, f"{speed:.{int(speed < 10)}f}x", va="center", fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel=f"Speed-up over jax.jit ({machine})", ylim=(len(speeds) - 0.5, -0.5))
    axes.set_xlim(left=min(0.8, axes.get_xlim()[0]))
    axes.set_yticks(range(len(speeds)), list(speeds))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(columns), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxpasses"}):
        figure.savefig(path, metadata={"Date": None})
