"""Colours, labels and axes that all figures share."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from mijax.core.errors import InputError, import_extra

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

# These remain distinct under the common forms of colour blindness.
BLUE, ORANGE, GREEN, LIGHT_BLUE, GREY = "#0072b2", "#d55e00", "#009e73", "#56b4e9", "#8a8f98"
PALETTE = (BLUE, ORANGE, GREEN, "#cc79a7", "#e6b800", LIGHT_BLUE, "#000000")
MI_LABEL = "mutual information (nats)"
_MAX_HORIZONTAL_TICK_CHARACTERS = 36


def ensure_axes(ax: "Axes | None") -> "Axes":
    """Return ``ax``, or the axes of a new figure if it is None."""
    return import_extra("matplotlib.pyplot", "plot").subplots(layout="constrained")[1] if ax is None else ax


def ensure_panels(
    axes: "Sequence[Axes] | None", shape: tuple[int, int], size: tuple[float, float]
) -> "Sequence[Axes]":
    """Return ``axes``, or if it is None a new figure's grid of ``shape`` panels, ``size`` inches in all."""
    if axes is None:
        pyplot = import_extra("matplotlib.pyplot", "plot")
        return list(pyplot.subplots(*shape, figsize=size, layout="constrained", squeeze=False)[1].flat)
    if len(axes) != shape[0] * shape[1]:
        raise InputError(f"This figure has {shape[0] * shape[1]} panels, but axes has {len(axes)}.")
    return axes


def format_label(name: object, max_length: int = 28) -> str:
    """Return ``name`` on one line of at most ``max_length`` characters, with mathtext disabled."""
    text = "".join(character if character.isprintable() else " " for character in str(name))
    if len(text) > max_length:
        text = f"{text[: max_length // 2]}…{text[1 - max_length // 2 :]}"
    return text.replace("$", r"\$")


def set_x_labels(ax: "Axes", names: Iterable[object], positions: Iterable[float] | None = None) -> None:
    """Label the x axis at ``positions`` (by default 0, 1, ...), and rotate labels that would overlap."""
    labels = [format_label(name) for name in names]
    ax.set_xticks(range(len(labels)) if positions is None else list(positions), labels)
    if len(labels) * max(map(len, labels)) > _MAX_HORIZONTAL_TICK_CHARACTERS:
        for label in ax.get_xticklabels():
            label.set(rotation=45, horizontalalignment="right", rotation_mode="anchor")


def add_legend_below(ax: "Axes", artists: "Mapping[str, Artist]", offset: float = 0.16) -> None:
    """Add a legend ``offset`` axes heights below ``ax``. Labels may start with an underscore."""
    column_count = max(1, min(len(artists), 56 // (max(map(len, artists)) + 4)))
    legend = ax.legend(
        artists.values(),
        artists,
        frameon=False,
        fontsize="small",
        loc="upper center",
        bbox_to_anchor=(0.5, -offset),
        ncols=column_count,
    )
    for line in legend.get_lines():
        line.set(alpha=1, markersize=11 if line.get_marker() == "." else 6)
