"""The option groups that the commands share. Imports neither JAX nor pandas, so that --help is fast."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args

import typer


class Group(NamedTuple):
    """Marks a dataclass whose fields become options, in one help panel and with a common prefix."""

    panel: str
    prefix: str = ""


def make_option(description: str, *flags: str, default: str | bool = True, **settings: Any) -> Any:
    """Return a Typer option. ``default`` replaces the default value in the help."""
    return typer.Option(*flags, help=description, show_default=default, **settings)


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Return a Typer command in which each parameter marked with ``Group`` is replaced by its fields."""

    def list_parameters(owner: Callable[..., Any], parent: Group | None) -> Iterator[inspect.Parameter]:
        for parameter in inspect.signature(owner).parameters.values():
            data_type, marker = get_args(parameter.annotation)
            if isinstance(marker, Group):
                yield from list_parameters(data_type, marker)
                continue
            marker = copy.copy(marker)
            if parent and isinstance(marker, typer.models.OptionInfo):
                marker.rich_help_panel = parent.panel
            name = (parent.prefix if parent else "") + parameter.name
            if data_type is bool and not parameter.default and not isinstance(marker.default, str):
                marker.default = f"--{name.replace('_', '-')}"  # A flag with no --no-... form.
            annotation: Any = Annotated[data_type, marker]  # type: ignore[valid-type]
            yield parameter.replace(name=name, annotation=annotation, kind=parameter.KEYWORD_ONLY)

    def call(owner: Callable[..., Any], prefix: str, values: dict[str, Any]) -> Any:
        arguments = {}
        for name, parameter in inspect.signature(owner).parameters.items():
            data_type, marker = get_args(parameter.annotation)
            is_group = isinstance(marker, Group)
            arguments[name] = call(data_type, marker.prefix, values) if is_group else values[prefix + name]
        return owner(**arguments)

    def expanded(**values: Any) -> None:
        call(command, "", values)

    parameters = list(list_parameters(command, None))
    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    expanded.__doc__ = command.__doc__
    return expanded


define_group = dataclasses.dataclass(frozen=True, kw_only=True)


@define_group
class TableOptions:
    """Keywords of both ``read_matrix`` and ``read_sample_table``."""

    name_column: Annotated[
        str | None, make_option("The column of names, by header or number; or a column of var.")
    ] = None
    header_row: Annotated[int | None, make_option("The header's line number; 0 if there is none.")] = None
    separator: Annotated[str | None, make_option("One character, or tab, comma, semicolon or space.")] = None
    decimal: Annotated[str | None, make_option("The decimal mark: '.' or ','.")] = None


@define_group
class MatrixOptions(TableOptions):
    """Keywords of ``read_matrix``."""

    layer: Annotated[str | None, make_option("A layer of a single-cell file, raw, or a worksheet.")] = None
    rename_duplicates: Annotated[bool, make_option("Append -1, -2, ... to repeated names.")] = False


@define_group
class DataOptions:
    """The expression file, and what is known of its samples."""

    file: Annotated[
        Path,
        typer.Argument(help="Expression matrix: TSV, CSV, xlsx, Parquet, GEO, GCT, 10x, h5ad, Zarr or loom."),
    ]
    genes_in: Annotated[
        Literal["rows", "columns"] | None, make_option("Where a table has its genes.", default="rows")
    ] = None
    value_columns: Annotated[
        str | None, make_option("The samples' columns: comma-separated headers, prefixes or patterns.")
    ] = None
    reader: Annotated[MatrixOptions, Group("Input")]
    regulators: Annotated[Path | None, make_option("A list of genes; only their pairs are tested.")] = None


@define_group
class SampleOptions:
    """Per-sample values, from the data's annotations or from a table."""

    covariates: Annotated[
        str | None, make_option("A table with one row per sample, or comma-separated annotations.")
    ] = None
    covariate_columns: Annotated[
        str | None, make_option("The comma-separated columns of that table to use.", default="all")
    ] = None
    depth: Annotated[
        str, make_option("Sequencing depth: auto, none, library_size, genes_detected or an annotation.")
    ] = "auto"
    sample_table: Annotated[
        Path | None, make_option("A table with one row per sample, whose columns serve as annotations.")
    ] = None
    reader: Annotated[TableOptions, Group("Samples and covariates", "sample_")]


@define_group
class AgainstOptions:
    """The second matrix."""

    against: Annotated[
        str | None,
        make_option("A second matrix, or comma-separated annotations, to test each gene against."),
    ] = None
    against_in: Annotated[
        Literal["rows", "columns"] | None, make_option("Where that table has its variables.", default="rows")
    ] = None
    against_columns: Annotated[
        str | None, make_option("Its columns to use: comma-separated headers, prefixes or patterns.")
    ] = None
    reader: Annotated[MatrixOptions, Group("Second matrix", "against_")]


@define_group
class StatisticOptions:
    """Keywords of every analysis."""

    bins: Annotated[int | None, make_option("Equal-frequency bins per gene.", default="by sample size")] = (
        None
    )
    estimator: Annotated[str, make_option("zhang, plugin, miller_madow or jackknife.")] = "zhang"
    hidden_factors: Annotated[
        int | None, make_option("Adjust for this many leading factors of the data.")
    ] = None
    top_variable: Annotated[int | None, make_option("Use only this many most variable genes.")] = None


@define_group
class SelectionOptions:
    """Keywords of ``scan`` and ``compare``."""

    fdr: Annotated[float, make_option("Keep q-values up to this; 1 keeps every pair.")] = 0.05
    correction: Annotated[str, make_option("bh or bonferroni.")] = "bh"
    top: Annotated[int | None, make_option("Keep this many strongest edges.")] = None
    top_per_gene: Annotated[int | None, make_option("Keep this many strongest edges of each gene.")] = None


@define_group
class RunOptions:
    """Keywords of every analysis."""

    checkpoint: Annotated[Path | None, make_option("Save finished tiles here; the same command resumes.")] = (
        None
    )
    workers: Annotated[int | None, make_option("Start this many local Dask workers.")] = None
    scheduler: Annotated[str | None, make_option("Join the Dask cluster at this address.")] = None
    tile_size: Annotated[
        int | None, make_option("Genes along each axis of a block.", default="automatic")
    ] = None


@define_group
class OutputOptions:
    """The files and messages to write."""

    output: Annotated[
        Path, make_option("The result: .tsv, .csv (either with .gz) or .parquet.", "--output", "-o")
    ]
    report: Annotated[Path | None, make_option("Also write an HTML page with figures and the top edges.")] = (
        None
    )
    color_by: Annotated[str | None, make_option("An annotation that colours the report's samples.")] = None
    quiet: Annotated[bool, make_option("Print only warnings and errors.", "--quiet", "-q")] = False


Data = Annotated[DataOptions, Group("Input")]
Samples = Annotated[SampleOptions, Group("Samples and covariates")]
Against = Annotated[AgainstOptions, Group("Second matrix")]
Statistic = Annotated[StatisticOptions, Group("Statistic")]
Selection = Annotated[SelectionOptions, Group("Selection")]
Run = Annotated[RunOptions, Group("Long runs")]
Output = Annotated[OutputOptions, Group("Output")]
TestName = Annotated[str, make_option("adaptive, g or monotone.", rich_help_panel="Statistic")]
