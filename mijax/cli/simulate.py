"""``mijax simulate``: the size and power of tests of independence, as a table and figures."""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import mijax
from mijax import InputError

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

# The distribution, the column and the title of each figure.
_FIGURES = {
    "size": ("size", "rejection_rate", "Size under independence"),
    "power": ("power", "rejection_rate", "Power"),
    "adjusted-power": ("power", "adjusted_power", "Size-adjusted power"),
}
_MAX_SIZES = 100_000
_SUM_TOLERANCE = 1e-4


def simulate(
    file: Annotated[
        Path | None,
        typer.Argument(help="A table of joint probabilities. Without one, run the study of Zhang (2019)."),
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="TSV, CSV or Parquet table; figures go in its directory.")
    ] = Path("simulation.tsv"),
    sizes: Annotated[str, typer.Option(help="Sample sizes: numbers or FIRST:LAST:STEP, comma-separated.")] = (
        "100:15000:100"
    ),
    replicates: Annotated[int, typer.Option(help="Tables for each distribution and size.")] = 50_000,
    tests: Annotated[
        str | None,
        typer.Option(help="Names, comma-separated.", show_default="the thesis's five, and calibrated"),
    ] = None,
    alpha: Annotated[float, typer.Option(help="The nominal level.")] = 0.05,
    size_adjusted: Annotated[bool, typer.Option("--size-adjusted", help="Add power at equal size.")] = False,
    calibrated_sizes: Annotated[
        int | None, typer.Option(help="Maximum number of sizes for the calibrated test.", show_default="all")
    ] = None,
    calibrated_replicates: Annotated[
        int | None, typer.Option(help="Maximum replicates for the calibrated test.", show_default="all")
    ] = None,
    seed: Annotated[int, typer.Option(help="The same seed gives the same table.")] = 0,
    plot: Annotated[bool, typer.Option(help="Draw the curves.")] = True,
) -> None:
    """Simulate the size and power of tests of independence."""
    from mijax.io.write import check_output, write_frame

    stem = output.name[: -len(check_output(output))]
    if file is not None and file.expanduser().resolve() == output.expanduser().resolve():
        raise InputError(f"{output} is the input file. Choose another name with -o.")
    if plot and importlib.util.find_spec("matplotlib") is None:
        typer.echo('Figures need matplotlib. In the mijax source directory: pip install ".[plot]"', err=True)
        plot = False
    names = [name for name in _FIGURES if plot and (size_adjusted or name != "adjusted-power")]
    figure_paths = {name: output.with_name(f"{stem}-{name}.png") for name in names}
    for path in figure_paths.values():
        check_output(path, [".png"])

    rates = mijax.thesis_study(
        None if file is None else _read_distributions(file),
        _parse_sizes(sizes),
        replicates=replicates,
        tests=None if tests is None else tests.replace(",", " ").split(),  # type: ignore[arg-type]
        calibrated_sizes=calibrated_sizes,
        calibrated_replicates=calibrated_replicates,
        alpha=alpha,
        seed=seed,
        size_adjusted=size_adjusted,
    )
    write_frame(rates, output)
    for name, path in figure_paths.items():
        _save_figure(rates, name, alpha, path)
    typer.echo(_format_summary(rates), err=True)
    typer.echo(f"Wrote {', '.join(map(str, [output, *figure_paths.values()]))}.", err=True)


def _read_distributions(file: Path) -> "dict[str, np.ndarray]":
    from mijax.io.read import read_number_table

    joint = read_number_table(file)
    if not (joint >= 0).all():
        raise InputError(f"{file}: Probabilities must be non-negative, not {joint[~(joint >= 0)][0]}.")
    if abs((total := joint.sum()) - 1) > _SUM_TOLERANCE:
        raise InputError(f"{file}: Probabilities must sum to one, not {total:.6g}. Divide them by their sum.")
    if min(joint.shape) < 2:
        raise InputError(
            f"{file}: A joint distribution needs at least 2 rows and 2 columns, not {joint.shape}."
        )
    typer.echo(
        f"Read a {len(joint)} × {joint.shape[1]} distribution; size uses its margins' product.", err=True
    )
    return {"size": joint.sum(1, keepdims=True) * joint.sum(0) / total**2, "power": joint}


def _parse_sizes(text: str) -> list[int]:
    sizes: list[int] = []
    for part in text.split(","):
        try:
            numbers = [int(field) for field in part.split(":")]
            first, last, step = (numbers[0], numbers[0], 1) if len(numbers) == 1 else numbers
        except ValueError:
            first = last = step = 0
        if step < 1 or last < first:
            raise InputError(f"Cannot parse {part!r} in --sizes. Write them like 50,100,200 or 100:1000:100.")
        if len(sizes) + (last - first) // step >= _MAX_SIZES:
            raise InputError(f"--sizes has more than {_MAX_SIZES:,} sizes. Use a larger step.")
        sizes += range(first, last + 1, step)
    return sizes


def _save_figure(rates: "pd.DataFrame", name: str, alpha: float, path: Path) -> None:
    from matplotlib.figure import Figure

    from mijax.io.write import write_atomically

    distribution, value, title = _FIGURES[name]
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    ax = mijax.plot.plot_sweep(
        rates[rates["distribution"] == distribution], value=value, reference=alpha, ax=figure.subplots()
    )
    ax.set_title(f"{title}, nominal level {alpha:g}")
    with write_atomically(path) as temporary:
        figure.savefig(temporary, dpi=130)


def _format_summary(rates: "pd.DataFrame") -> str:
    lines = []
    for test, rows in rates.groupby("test", sort=False):
        size, power = (rows["rejection_rate"][rows["distribution"] == name] for name in ("size", "power"))
        lines.append(
            f"{test:<19} size {size.min():.3f} to {size.max():.3f}, power {power.iloc[-1]:.3f} at "
            f"n = {rows['n'].max():,} ({len(size)} sizes × {rows['replicates'].max():,} replicates)"
        )
    return "\n".join(lines)
