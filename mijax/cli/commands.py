"""The commands other than ``simulate``. Each passes its options to the public Python functions."""

import logging
import time
from pathlib import Path
from typing import Annotated, Any

import typer

import mijax
from mijax import io
from mijax.cli.analysis import Analysis, split_names
from mijax.cli.options import (
    Against,
    Data,
    Group,
    Output,
    Run,
    Samples,
    Selection,
    Statistic,
    TestName,
    define_group,
    make_option,
)

logger = logging.getLogger(__name__)

_SUGGESTED_FDR = 0.05


@define_group
class ScanOptions:
    """The keywords of ``scan`` that ``compare`` lacks."""

    fdr_within: Annotated[str, make_option("all, or target to correct each target's pairs separately.")] = (
        "all"
    )
    min_mi: Annotated[float | None, make_option("Keep edges with at least this MI.")] = None


def run_scan(
    *,
    groupby: Annotated[str | None, make_option("Scan within each group of this annotation.")] = None,
    data: Data,
    output: Output,
    samples: Samples,
    against: Against,
    test: TestName = "adaptive",
    statistic: Statistic,
    selection: Selection,
    options: Annotated[ScanOptions, Group("Selection")],
    run: Run,
) -> None:
    """Test every pair of genes, and write the significant ones, strongest first."""
    io.check_export(output.output, "edges")
    analysis = Analysis(data, samples, output, against, groups=("groupby", groupby))
    arguments = _merge_options(statistic, selection, options, run, test=test, groupby=analysis.groups)
    analysis.finish(
        mijax.scan(analysis.matrix, **arguments, **analysis.arguments, **analysis.streaming_arguments)
    )


def run_compare(
    *,
    by: Annotated[str, make_option("The annotation that assigns the samples to groups.")],
    groups: Annotated[
        str | None, make_option("The comma-separated groups to compare.", default="all")
    ] = None,
    data: Data,
    output: Output,
    samples: Samples,
    against: Against,
    statistic: Statistic,
    selection: Selection,
    run: Run,
) -> None:
    """Find the pairs of genes whose association differs between groups of samples."""
    io.check_export(output.output, "edges")
    analysis = Analysis(data, samples, output, against, groups=("by", by))
    column = (
        analysis.matrix.annotations[analysis.groups] if isinstance(analysis.groups, str) else analysis.groups
    )
    # The labels may be numbers or Booleans, and the option is text.
    labels = {
        text: label
        for label in column.dropna().unique()
        for text in (str(label), str(label).removesuffix(".0"))
    }
    selected = [labels.get(name, name) for name in split_names(groups)] or None
    arguments = _merge_options(statistic, selection, run, by=analysis.groups, groups=selected)
    analysis.finish(
        mijax.compare(analysis.matrix, **arguments, **analysis.arguments, **analysis.streaming_arguments)
    )


@define_group
class NetworkOptions:
    """Keywords of ``infer_network``."""

    method: Annotated[
        str | None, make_option("The score: conditional, context, clr, mrnet or mi.", default="conditional")
    ] = None
    max_regulators: Annotated[int, make_option("The maximum number of regulators per target.")] = 20
    prune: Annotated[bool, make_option("Remove indirect edges, as ARACNe does.")] = False
    tolerance: Annotated[
        float, make_option("Keep an edge within this fraction of an indirect path's MI.")
    ] = 0.0
    resamples: Annotated[int, make_option("Count each edge in this many random halves of the samples.")] = 0
    seed: Annotated[int, make_option("The seed of those halves.")] = 0
    splines: Annotated[int, make_option("B-splines per gene.")] = 5
    degree: Annotated[int, make_option("Their degree; 0 is equal-width bins.")] = 1
    fdr: Annotated[float, make_option("Keep q-values up to this; 1 keeps the whole ranking.")] = 1.0
    top: Annotated[int | None, make_option("Keep this many highest-scoring edges.")] = None


def run_network(
    *,
    options: Annotated[NetworkOptions, Group("Network")],
    data: Data,
    output: Output,
    format: Annotated[
        str | None,
        make_option(
            "edges, decoupler, pyscenic, viper (pyVIPER), aracne2regulon (R's viper), aracne3 or graphml.",
            default="graphml for that suffix, otherwise edges",
            rich_help_panel="Output",
        ),
    ] = None,
    samples: Samples,
    test: TestName = "adaptive",
    statistic: Statistic,
    run: Run,
) -> None:
    """Rank each gene's likely regulators, test each edge, and write the network, best first."""
    export_format = io.check_export(output.output, format)  # type: ignore[arg-type]
    analysis = Analysis(data, samples, output)
    arguments = _merge_options(options, statistic, run, test=test)
    network = mijax.infer_network(analysis.matrix, **arguments, **analysis.arguments)
    _log_network(network.summary, int((network.edges["qvalue"] <= _SUGGESTED_FDR).sum()))
    logger.info("Writing %s edges to %s.", f"{len(network.edges):,}", output.output)
    mijax.export_network(network.edges, output.output, format=export_format)
    analysis.finish(network)


def _log_network(summary: Any, significant_count: int) -> None:
    if summary["tiles_resumed"]:
        logger.info(f"Took {summary['tiles_resumed']:,} finished tiles from the checkpoint.")
    logger.info(
        f"Chose {summary['chosen']:,} {'directed' if summary['directed'] else 'undirected'} edges by the "
        f"{summary['method']} score, with up to {summary['max_regulators']:,} regulators for each target."
    )
    if summary["prune"]:
        logger.info(f"Pruning removed {summary['pruned']:,} other edges as indirect.")
    if summary["fdr"] < 1:
        logger.info(f"{summary['significant']:,} edges pass a false discovery rate of {summary['fdr']:g}.")
    if excluded_count := summary["significant"] - summary["edges"]:
        logger.info(f"{excluded_count:,} of them are excluded by --top {summary['top']}.")
    if summary["fdr"] == 1 and significant_count < summary["edges"]:
        logger.info(
            f"{significant_count:,} of the {summary['edges']:,} edges have a q-value of at most "
            f"{_SUGGESTED_FDR}; --fdr {_SUGGESTED_FDR} excludes the others."
        )


@define_group
class ModuleOptions:
    """Keywords of ``find_modules``."""

    top_per_gene: Annotated[int, make_option("Cluster this many strongest edges of each gene.")] = 30
    fdr: Annotated[float, make_option("Use edges with q-values up to this.")] = 0.05
    resolution: Annotated[float, make_option("A higher value gives more and smaller modules.")] = 1.0
    min_size: Annotated[int, make_option("The minimum number of genes in a module.")] = 10
    signed: Annotated[bool, make_option("Separate negatively related genes.")] = False
    seed: Annotated[int, make_option("The seed of the clustering.")] = 0


def run_modules(
    *,
    options: Annotated[ModuleOptions, Group("Modules")],
    data: Data,
    output: Output,
    scores: Annotated[
        Path | None, make_option("Also write each module's score in each sample.", rich_help_panel="Output")
    ] = None,
    samples: Samples,
    test: TestName = "adaptive",
    statistic: Statistic,
    run: Run,
) -> None:
    """Group associated genes into modules, and write each gene's module, connectivity and membership."""
    for path in filter(None, (output.output, scores)):
        io.check_export(path, "edges")
    analysis = Analysis(data, samples, output, other_outputs=(scores,))
    arguments = _merge_options(options, statistic, run, test=test)
    modules = mijax.find_modules(analysis.matrix, **arguments, **analysis.arguments)
    logger.info("Writing the modules of %s genes to %s.", f"{len(modules.genes):,}", output.output)
    io.write_frame(modules.genes, output.output)
    if scores is not None:
        io.write_frame(modules.scores.add_prefix("module_").reset_index(names="sample"), scores)
    analysis.finish(modules)


def run_demo(
    genes: Annotated[int, typer.Option(help="Genes to generate.")] = 2000,
    samples: Annotated[int, typer.Option(help="Samples to generate.")] = 200,
    seed: Annotated[int, typer.Option(help="The seed of the generated data.")] = 0,
    save: Annotated[
        Path | None, typer.Option(help="Write the generated matrix here, to try other commands.")
    ] = None,
) -> None:
    """Scan generated data with a planted network, and show what was found."""
    data, planted = mijax.planted_network(genes, samples, seed=seed)
    if save is not None:
        io.write_frame(data.T.reset_index(names="gene"), save)
    typer.echo(f"Generated {genes:,} genes × {samples:,} samples with {len(planted):,} planted edges.")
    start = time.perf_counter()
    edges, summary, _ = mijax.scan(data)
    elapsed = time.perf_counter() - start
    typer.echo(
        f"Tested {summary['pairs_tested']:,} pairs in {elapsed:.1f} s, compilation included; "
        f"{len(edges):,} pass a false discovery rate of {summary['fdr']}.\n"
    )
    if len(edges):
        typer.echo(edges.head(5).to_string(index=False, float_format="{:.3g}".format) + "\n")

    recovered = planted.merge(edges, how="left")
    for relation, rows in recovered.groupby("relation", sort=False):
        line = f"{relation:>10}: found {rows['mi'].count()} of {len(rows)}"
        typer.echo(
            line + (f", mean |Spearman| {rows['spearman'].abs().mean():.2f}" if rows["mi"].count() else "")
        )
    module = dict(zip(planted["target"], planted["source"], strict=True))
    pairs = zip(edges["source"], edges["target"], strict=True)
    false_count = sum(module.get(source, source) != module.get(target, target) for source, target in pairs)
    indirect_count = len(edges) - recovered["mi"].count() - false_count
    typer.echo(
        f"Of the other edges, {indirect_count:,} join targets of one regulator and {false_count:,} are false."
    )


def _merge_options(*groups: object, **options: object) -> dict[str, Any]:
    """Return the options that are set, as keyword arguments."""
    merged = {name: value for group in groups for name, value in vars(group).items()} | options
    return {name: value for name, value in merged.items() if value is not None}
