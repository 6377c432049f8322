"""Convert edge tables to the formats that other network tools read."""

import math
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np
import pandas as pd
from scipy import sparse

from mijax.core.errors import InputError, check_choice, check_integer, format_names, import_extra
from mijax.io.base import PathLike
from mijax.io.write import check_output, write_atomically, write_frame

if TYPE_CHECKING:
    import networkx

type ExportFormat = Literal["edges", "aracne3", "pyscenic", "viper", "aracne2regulon", "decoupler", "graphml"]

_ENDS = ["source", "target"]


def to_aracne3(edges: pd.DataFrame, *, directed: bool | None = None) -> pd.DataFrame:
    """Convert edges to the six columns of ARACNe3's consolidated network.

    Parameters
    ----------
    edges
        The ``edges`` of a scan or network.
    directed
        Whether only the sources are regulators; otherwise each edge is listed in both directions.
        None means ``edges.attrs["directed"]``, or False if that is absent.

    Returns
    -------
    DataFrame
        ``count.values`` is ``subsample_count``, or 1 without subsampling. ``log.p.values`` is the natural
        logarithm of the independence test's p-value, where ARACNe3 tests the count.

    Examples
    --------
    >>> row = {"source": "A", "target": "B", "mi": 0.5, "spearman": -0.8, "log10_pvalue": -2.0}
    >>> to_aracne3(pd.DataFrame([row]), directed=True).round(2).values.tolist()
    [['A', 'B', 0.5, -0.8, 1, -4.61]]
    """
    edges = _list_regulatory_edges(edges, directed, "mi", "spearman", "log10_pvalue")
    return pd.DataFrame(
        {
            "regulator.values": edges["source"],
            "target.values": edges["target"],
            "mi.values": edges["mi"].clip(lower=0),
            "scc.values": edges["spearman"].fillna(0),
            "count.values": edges.get("subsample_count", 1),
            "log.p.values": edges["log10_pvalue"] * math.log(10),
        }
    )


def to_pyscenic(edges: pd.DataFrame, *, directed: bool | None = None) -> pd.DataFrame:
    """Convert edges to the adjacencies that ``pyscenic ctx`` reads.

    Parameters
    ----------
    edges, directed
        As in :func:`to_aracne3`.

    Returns
    -------
    DataFrame
        ``TF target importance``, where the importance is a network's score or a scan's MI.

    Examples
    --------
    >>> to_pyscenic(pd.DataFrame({"source": ["A"], "target": ["B"], "score": [0.5]}))
      TF target  importance
    0  A      B         0.5
    1  B      A         0.5
    """
    edges = _list_regulatory_edges(edges, directed)
    return pd.DataFrame({"TF": edges["source"], "target": edges["target"], "importance": get_weights(edges)})


def to_viper(edges: pd.DataFrame, *, directed: bool | None = None) -> pd.DataFrame:
    """Convert edges to the table of a pyVIPER ``Interactome``.

    For R's viper package, use :func:`export_network` with ``format="aracne2regulon"``.

    Parameters
    ----------
    edges, directed
        As in :func:`to_aracne3`.

    Returns
    -------
    DataFrame
        ``regulator target mor likelihood``. The mode of regulation is Spearman's correlation (0 if that is
        undefined), and the likelihood is the score divided by the regulator's highest.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": "A", "target": ["B", "C"], "score": [4, 1], "spearman": [0.9, -0.5]})
    >>> to_viper(edges, directed=True)
      regulator target  mor  likelihood
    0         A      B  0.9        1.00
    1         A      C -0.5        0.25
    """
    edges = _list_regulatory_edges(edges, directed, "spearman")
    return pd.DataFrame(
        {
            "regulator": edges["source"],
            "target": edges["target"],
            "mor": edges["spearman"].fillna(0),
            "likelihood": _scale_within_source(get_weights(edges), edges["source"]),
        }
    )


def to_decoupler(
    edges: pd.DataFrame, *, max_targets: int | None = 50, directed: bool | None = None
) -> pd.DataFrame:
    """Convert edges to signed regulons, in the table that decoupler takes as ``net``.

    Parameters
    ----------
    edges
        The ``edges`` of a scan or network, or the result of ``Network.regulons``.
    max_targets
        The maximum number of targets per source, of which the highest scores are kept. None keeps all.
    directed
        As in :func:`to_aracne3`.

    Returns
    -------
    DataFrame
        ``source target weight``. The weight is the score divided by the source's highest, with the sign of
        Spearman's correlation. Edges with no sign or no positive score are excluded.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": "A", "target": ["B", "C"], "score": [4, 1], "spearman": [0.9, -0.5]})
    >>> to_decoupler(edges, directed=True)
      source target  weight
    0      A      B    1.00
    1      A      C   -0.25
    """
    if max_targets is not None:
        check_integer("max_targets", max_targets)
    if isinstance(edges, pd.DataFrame) and "weight" in edges and "spearman" not in edges:
        edges, directed = edges.assign(score=edges["weight"].abs(), spearman=edges["weight"]), True
    edges = _list_regulatory_edges(edges, directed, "spearman")
    edges = edges[(get_weights(edges) > 0) & (edges["spearman"].abs() > 0)]
    edges = edges.sort_values(find_weight_column(edges), ascending=False, kind="stable").drop_duplicates(
        _ENDS
    )
    if max_targets is not None:
        edges = edges.groupby("source", observed=True).head(max_targets)
    weight = np.sign(edges["spearman"]) * _scale_within_source(get_weights(edges), edges["source"])
    regulons = (
        edges[_ENDS].astype(str).assign(weight=weight).sort_values("source", kind="stable", ignore_index=True)
    )
    regulons.attrs = {"directed": True}
    return regulons


def _convert_to_three_columns(edges: pd.DataFrame, *, directed: bool | None) -> pd.DataFrame:
    """Return regulator, target and MI. The MI must be positive: ``aracne2regulon`` makes it a weight."""
    edges = _list_regulatory_edges(edges, directed, "mi")
    return edges.loc[edges["mi"] > 0, [*_ENDS, "mi"]]


def to_networkx(edges: pd.DataFrame, *, directed: bool | None = None) -> "networkx.Graph":
    """Convert edges to a NetworkX graph.

    Parameters
    ----------
    edges, directed
        As in :func:`to_aracne3`.

    Returns
    -------
    networkx.Graph or networkx.DiGraph
        Each edge has every column as an attribute, and the score as ``weight``.

    Examples
    --------
    >>> to_networkx(pd.DataFrame({"source": ["A"], "target": ["B"], "score": [0.5]}))["B"]["A"]["weight"]
    0.5
    """
    networkx = import_extra("networkx", "graph")
    _check_single_network(edges)
    graph_type = networkx.DiGraph if _is_directed(edges, directed) else networkx.Graph
    return networkx.from_pandas_edgelist(
        edges.assign(weight=get_weights(edges)), edge_attr=True, create_using=graph_type
    )


def to_sparse(
    edges: pd.DataFrame, genes: Iterable[Hashable], *, directed: bool | None = None
) -> sparse.csr_array:
    """Convert edges to a sparse matrix of scores.

    Parameters
    ----------
    edges, directed
        As in :func:`to_aracne3`.
    genes
        The names of the rows and columns, including every gene that has an edge.

    Returns
    -------
    scipy.sparse.csr_array
        Sources × targets; symmetric unless the edges are directed.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": ["A"], "target": ["C"], "score": [0.5]})
    >>> to_sparse(edges, ["A", "B", "C"]).toarray().tolist()
    [[0.0, 0.0, 0.5], [0.0, 0.0, 0.0], [0.5, 0.0, 0.0]]
    """
    edges, index = _orient_edges(edges, directed), pd.Index(list(genes))
    if not index.is_unique:
        raise InputError(f"genes repeats {format_names(index[index.duplicated()])}. List each gene once.")
    indices = tuple(index.get_indexer(edges[end]) for end in _ENDS)
    absent = {*edges["source"][indices[0] < 0], *edges["target"][indices[1] < 0]}
    if absent:
        raise InputError(f"genes lacks {format_names(sorted(absent))}. List every gene that has an edge.")
    return sparse.csr_array((get_weights(edges).to_numpy(), indices), shape=(len(index), len(index)))


_CONVERTERS: dict[str, Callable[..., pd.DataFrame]] = {
    "edges": lambda edges, directed: edges,
    "aracne3": to_aracne3,
    "pyscenic": to_pyscenic,
    "viper": to_viper,
    "aracne2regulon": _convert_to_three_columns,
    "decoupler": to_decoupler,
}


def check_export(path: PathLike, format: ExportFormat | None = None) -> ExportFormat:
    """Raise if the export would fail, before any work is done; return the format."""
    if format is None:
        format = "graphml" if Path(path).suffix.lower() == ".graphml" else "edges"
    check_choice("format", format, get_args(ExportFormat.__value__))
    if format == "graphml":
        check_output(path, (".graphml", ".xml"))
        import_extra("networkx", "graph")
    elif format == "aracne2regulon":
        check_output(path, (".tsv", ".txt"))
    else:
        check_output(path)
    return format


def export_network(
    edges: pd.DataFrame, path: PathLike, *, format: ExportFormat | None = None, directed: bool | None = None
) -> None:
    """Write the edges of a scan or network for another tool.

    Parameters
    ----------
    edges, directed
        As in :func:`to_aracne3`.
    path
        A .tsv, .csv, .parquet or .graphml file.
    format
        ``"edges"`` (the table unchanged), ``"aracne3"``, ``"pyscenic"``, ``"viper"`` (for pyVIPER),
        ``"aracne2regulon"`` (for that function of R's viper, with ``format="3col"``), ``"decoupler"`` or
        ``"graphml"``. None means ``"graphml"`` for that suffix and otherwise ``"edges"``.

    Returns
    -------
    None

    Examples
    --------
    >>> path = getfixture("tmp_path") / "network.txt"
    >>> edges = pd.DataFrame({"source": ["A"], "target": ["B"], "mi": [0.5]})
    >>> export_network(edges, path, format="aracne2regulon", directed=True)
    >>> path.read_text()
    'A\\tB\\t0.5\\n'
    """
    format = check_export(path, format)
    if format == "graphml":
        _write_graphml(edges, path, directed)
    else:
        _check_is_table(edges)
        write_frame(_CONVERTERS[format](edges, directed=directed), path, header=format != "aracne2regulon")


def _write_graphml(edges: pd.DataFrame, path: PathLike, directed: bool | None) -> None:
    check_columns(edges)
    # XML cannot hold most control characters, even escaped.
    names = {end: edges[end].astype(str).str.replace(r"[\x00-\x1f]", " ", regex=True) for end in _ENDS}
    graph = to_networkx(edges.assign(**names), directed=_is_directed(edges, directed))
    for *_, attributes in graph.edges(data=True):
        # Java, and therefore Cytoscape, cannot parse Python's "nan" and "inf".
        for name, value in list(attributes.items()):
            if isinstance(value, float) and not math.isfinite(value):
                del attributes[name]
    with write_atomically(path) as temporary:
        import_extra("networkx", "graph").write_graphml(graph, temporary, named_key_ids=True)


def find_weight_column(edges: pd.DataFrame) -> str:
    """Return the column that ranks edges: a network's score, or a scan's MI."""
    return "score" if "score" in edges else "mi"


def get_weights(edges: pd.DataFrame) -> pd.Series:
    """Return the values of :func:`find_weight_column`."""
    return edges[find_weight_column(edges)]


def _scale_within_source(scores: pd.Series, sources: pd.Series) -> pd.Series:
    scores = scores.clip(lower=0)
    return (scores / scores.groupby(sources, observed=True).transform("max")).fillna(0)


def _check_is_table(edges: object) -> None:
    if not isinstance(edges, pd.DataFrame):
        raise InputError(f"Pass the .edges of a scan or network, not a {type(edges).__name__}.")


def check_columns(edges: pd.DataFrame, *required: str) -> None:
    """Raise if a table lacks the source, the target, the weight or any ``required`` column."""
    _check_is_table(edges)
    if absent := [name for name in (*_ENDS, find_weight_column(edges), *required) if name not in edges]:
        raise InputError(
            f"The edges lack the columns {format_names(absent)}. Pass the .edges of a scan or network."
        )


def _check_single_network(edges: pd.DataFrame, *required: str) -> None:
    check_columns(edges, *required)
    if "group" in edges and edges["group"].nunique() > 1:
        raise InputError(
            'The edges belong to several groups. Export each of edges.groupby("group") separately.'
        )


def _is_directed(edges: pd.DataFrame, directed: bool | None) -> bool:
    return bool(edges.attrs.get("directed", False) if directed is None else directed)


def _orient_edges(edges: pd.DataFrame, directed: bool | None, *required: str) -> pd.DataFrame:
    """Return the edges, each followed by its reverse unless they are directed."""
    _check_single_network(edges, *required)
    if _is_directed(edges, directed):
        return edges.reset_index(drop=True)
    both = pd.concat([edges, edges.rename(columns={"source": "target", "target": "source"})])
    interleaved = both.iloc[np.arange(len(both)).reshape(2, -1).T.ravel()]
    return interleaved.drop_duplicates(_ENDS, ignore_index=True)


def _list_regulatory_edges(edges: pd.DataFrame, directed: bool | None, *required: str) -> pd.DataFrame:
    """Return the oriented edges under the input's gene names, which other tools look up in the same input."""
    oriented = _orient_edges(edges, directed, *required)
    oriented.attrs = {}
    if not (original_names := edges.attrs.get("original_names")):
        return oriented
    for end in _ENDS:
        names = oriented[end].astype(str)
        oriented[end] = names.map(original_names).fillna(names)
    return oriented[oriented["source"] != oriented["target"]].drop_duplicates(_ENDS, ignore_index=True)
