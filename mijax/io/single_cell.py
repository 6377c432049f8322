"""Single-cell formats: AnnData in memory, .h5ad and Zarr; Cell Ranger's directories and .h5 files; loom."""

import dataclasses
import io
import math
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from mijax.core.errors import InputError, format_names, import_extra
from mijax.core.matrix import TOTAL_COUNT_COLUMNS, Matrix, convert_values, make_matrix
from mijax.io import vocabulary
from mijax.io.base import (
    ReadOptions,
    check_declared_size,
    format_option,
    get_stored_size,
    make_names_unique,
    open_hdf5,
)

#: The layer names under which Scanpy, scvi-tools and Seurat's converters keep raw counts.
COUNT_LAYERS = ("counts", "count", "raw_counts", "counts_raw", "umi", "umis")

# Attribute names after `normalize_header`, in order of preference.
_SYMBOL_COLUMNS = (
    "gene",
    "varnames",
    "genenames",
    "genename",
    "featurename",
    "genesymbols",
    "genesymbol",
    "symbol",
)
_ID_COLUMNS = ("geneids", "geneid", "accession", "ensemblid", "featureid")
_BARCODE_COLUMNS = ("cellid", "obsnames", "cellnames")
_LOOM_BATCH_SIZE = 1 << 24
_BYTES_PER_NAME = 64


class Source(NamedTuple):
    """The attributes of an AnnData that :func:`convert_anndata` uses. The matrices may still be on disk."""

    X: Any
    obs: pd.DataFrame
    var: pd.DataFrame
    layers: Mapping[str, Any] = {}
    raw: "Source | None" = None


def convert_anndata(data: Any, options: ReadOptions, load: Callable[[Any], Any] = convert_values) -> Matrix:
    """Convert an AnnData or a ``Source``. ``load`` reads and validates one of its matrices."""
    layer, layer_names = options.layer, [name for name in data.layers if name]
    if layer == "raw" and layer not in layer_names and data.raw is not None:
        data, layer, layer_names = Source(data.raw.X, data.obs, data.raw.var), None, []
    if layer is not None and layer not in layer_names:
        raise InputError(
            f"There is no layer {layer!r}. The layers are: {format_names(layer_names, 20) or 'none'}."
        )
    if (element := data.X if layer is None else data.layers[layer]) is None:
        raise InputError(
            f"There is no X. Choose among {format_names(layer_names, 20)} with {format_option('layer')}."
        )
    values, is_gene = load(element), _find_gene_features(data.var)
    matrix = make_matrix(values, range(len(data.var)), data.obs.index, annotations=data.obs)
    counts_layer = next((name for name in layer_names if name.lower() in COUNT_LAYERS), None)
    counts = counts_layer and (values if counts_layer == layer else load(data.layers[counts_layer]))
    fields = _find_counts(data, counts if counts_layer and _holds_counts(counts) else None, load)
    if options.layer is not None:
        fields = {"total_counts": fields["total_counts"]}
    matrix = dataclasses.replace(matrix, **fields).take_variables(is_gene)
    if not is_gene.all():
        excluded = _get_feature_types(data.var)[~is_gene].unique()
        matrix = matrix.with_notes(f"Features excluded, as they are not genes: {format_names(excluded)}.")
    return _name_variables(matrix, data.var[is_gene], options.name_column)


def _get_feature_types(var: pd.DataFrame) -> pd.Series:
    name = next((name for name in ("feature_types", "feature_type") if name in var), None)
    return var[name] if name else pd.Series(False, var.index)


def _find_gene_features(var: pd.DataFrame) -> np.ndarray:
    """Return a mask that excludes antibodies, guides and peaks, which are not on the scale of genes."""
    codes, types = pd.factorize(_get_feature_types(var), use_na_sentinel=False)
    is_gene = np.array([str(name).lower() in ("gene expression", "gex") for name in types], bool)[codes]
    return is_gene if is_gene.any() else ~is_gene


def _holds_counts(values: Any) -> bool:
    """Return whether values are counts. Estimated counts, as from RSEM, are partly fractional."""
    stored = values.data if sparse.issparse(values) else values.ravel(order="K")
    sample = stored[:: len(stored) // 1_000_003 + 1]
    sample = sample[(sample != 0) & ~np.isnan(sample)]
    if not len(sample) or sample.min() < 0:
        return False
    integer_share = np.mean(sample == np.rint(sample))
    return bool(integer_share == 1 or (integer_share > 0.3 and sample.max() > 100))


def _find_counts(data: Any, counts: Any, load: Callable[[Any], Any]) -> dict[str, Any]:
    """Return the ``Matrix`` fields that come from the counts layer, ``counts``, and from ``.raw``."""
    raw_values, complete, complete_var = None, counts, data.var
    if data.raw is not None and data.raw.X is not None:
        raw, raw_names = load(data.raw.X), data.raw.var.index
        if raw.shape != (len(data.obs), len(raw_names)):
            raise InputError(f"The shape {raw.shape} of raw.X does not match obs and raw.var.")
        has_counts, has_more_genes = _holds_counts(raw), len(raw_names) > len(data.var)
        if has_more_genes or (has_counts and counts is None and len(raw_names) == len(data.var)):
            complete, complete_var = raw if has_counts else None, data.raw.var
        if not raw_names.equals(data.var.index):
            indices = raw_names.get_indexer_for(data.var.index)
            raw = raw[:, indices] if len(indices) == len(data.var) and (indices >= 0).all() else None
        if not has_counts:
            raw_values = raw
        elif counts is None:
            counts = raw
    totals = None if complete is None else _sum_counts(complete, complete_var, data.obs)
    return {"counts": counts, "raw_values": raw_values, "total_counts": totals}


def _sum_counts(counts: Any, var: pd.DataFrame, obs: pd.DataFrame) -> np.ndarray | None:
    """Return each sample's sum over genes, or None if ``var`` or a larger total in ``obs`` shows a subset."""
    if "highly_variable" in var and var["highly_variable"].isin([True]).all():
        return None
    totals = counts.sum(axis=1, dtype=np.float64)
    for name in obs.columns.intersection(TOTAL_COUNT_COLUMNS):
        if obs[name].dtype.kind in "iuf" and obs[name].astype(float).sum() > 1.0001 * totals.sum():
            return None
    is_gene = _find_gene_features(var)
    return totals if is_gene.all() else totals - counts[:, ~is_gene].sum(axis=1, dtype=np.float64)


def _name_variables(matrix: Matrix, var: pd.DataFrame, name_column: str | int | None) -> Matrix:
    """Name the variables by the index of ``var`` or by one of its columns, and make the names unique."""
    names, id_column, notes = var.index, _find_column(var, _ID_COLUMNS), []
    id_columns = [] if id_column is None else [var[id_column].to_numpy()]
    if name_column is not None:
        if name_column not in var:
            raise InputError(
                f"name_column: there is no gene attribute {name_column!r}. "
                f"The attributes are: {format_names(var.columns, 20) or 'none'}."
            )
        chosen = var[name_column].astype(object)
        names = pd.Index(chosen.where(chosen.notna() & (chosen != ""), names.to_numpy()).astype(str))
        id_columns.insert(0, var.index.to_numpy())
    elif str(names[0]) == "0" and names.astype(str).equals(pd.RangeIndex(len(names)).astype(str)):
        notes.append("The genes have no names, so they are numbered from 0.")
        if len(var.columns):
            notes.append(f"{format_option('name_column')} takes names from: {format_names(var.columns)}.")
    elif str(names[0]).startswith("ENS") and (symbols := _find_column(var, _SYMBOL_COLUMNS)):
        notes.append(f"The genes are named by id; {format_option('name_column')} can select {symbols!r}.")
    original_names: dict[str, str] = {}
    if not names.is_unique:
        renamed, original_names, rename_notes = make_names_unique(names, id_columns, add_numbers=True)
        names, notes = pd.Index(renamed), notes + rename_notes
    variables = pd.Index(np.asarray(names)) if isinstance(names, pd.CategoricalIndex) else names
    return dataclasses.replace(matrix, variables=variables, original_names=original_names).with_notes(*notes)


def _find_column(frame: pd.DataFrame, candidates: tuple[str, ...]) -> str | None:
    spellings = {vocabulary.normalize_header(str(name)): name for name in frame.columns}
    return next((spellings[name] for name in candidates if name in spellings), None)


def _check_shape(shape: Any, sample_count: int, gene_count: int) -> None:
    """Raise if a declared shape disagrees with the names, before anything of that shape is allocated."""
    if tuple(map(int, shape)) != (sample_count, gene_count):
        raise InputError(
            f"The matrix declares {' × '.join(f'{size:,}' for size in shape)} cells × genes, but there are "
            f"names for {sample_count:,} × {gene_count:,}. It is damaged, or has other names."
        )


def _count_declared_bytes(element: Any) -> int:
    """Return the decompressed size of an HDF5 or Zarr array or group, from metadata alone."""
    if not hasattr(element, "dtype"):
        return sum(_count_declared_bytes(element[name]) for name in element)
    item_size = _BYTES_PER_NAME if element.dtype.kind in "OT" else element.dtype.itemsize
    return math.prod(element.shape or ()) * item_size


def _get_shape(element: Any) -> tuple[int, ...]:
    return tuple(map(int, element.shape if hasattr(element, "dtype") else element.attrs["shape"]))


def read_h5ad(path: Path, options: ReadOptions) -> Matrix:
    """Read an AnnData .h5ad file."""
    with open_hdf5(path) as file:
        return _read_anndata_store(file, path, options, "read_h5ad")


def read_zarr(path: Path, options: ReadOptions) -> Matrix:
    """Read an AnnData Zarr store."""
    return _read_anndata_store(
        import_extra("zarr", "single-cell").open_group(path, mode="r"), path, options, "read_zarr"
    )


def _read_anndata_store(root: Any, path: Path, options: ReadOptions, legacy_reader: str) -> Matrix:
    """Decode with anndata only what is needed, and leave embeddings, graphs and other layers on disk."""
    anndata, stored_size = import_extra("anndata", "single-cell"), get_stored_size(path)

    def read(element: Any) -> Any:
        check_declared_size(_count_declared_bytes(element), stored_size)
        return anndata.io.read_elem(element)

    def read_source(group: Any, layers: dict[str, Any]) -> Source:
        matrices = [element for element in (group.get("X"), *layers.values()) if element is not None]
        if not matrices:
            raise InputError("There is no matrix in this file: it has neither X nor layers.")
        shape = _get_shape(matrices[0])
        check_declared_size(_BYTES_PER_NAME * sum(shape), stored_size)
        frames = {"obs": read(root["obs"]) if group is root else None, "var": read(group["var"])}
        sizes = [
            len(frame) if isinstance(frame, pd.DataFrame) else size
            for frame, size in zip(frames.values(), shape, strict=True)
        ]
        for element in matrices:
            _check_shape(_get_shape(element), *sizes)
        # The constructor converts a plain mapping to a DataFrame, as anndata's own readers do.
        frames = anndata.AnnData(sparse.csr_array(shape), **frames)
        return Source(group.get("X"), frames.obs, frames.var, layers)

    # anndata warns about old encodings and repeated names, both of which are handled.
    with warnings.catch_warnings(action="ignore"):
        if hasattr(root["obs"], "dtype"):  # The layout before anndata 0.7.
            check_declared_size(_count_declared_bytes(root), stored_size)
            return convert_anndata(getattr(anndata.io, legacy_reader)(path), options)
        layers = {}
        if "layers" in root:
            # anndata resolves the layers' names; the callback leaves their data unread.
            layers = anndata.experimental.read_dispatched(
                root["layers"],
                lambda decode, name, element, iospec: decode(element) if name == "/layers" else element,
            )
        source = read_source(root, layers)
        if "raw/X" in root:
            source = source._replace(raw=read_source(root["raw"], {}))
        return convert_anndata(source, options, lambda element: convert_values(read(element)))


def read_10x_h5(path: Path, options: ReadOptions) -> Matrix:
    """Read Cell Ranger's HDF5 file. Version 2 has a group per genome; later ones have "matrix"."""
    with open_hdf5(path) as file:
        groups = [name for name in file if f"{name}/barcodes" in file and f"{name}/indptr" in file]
        if len(groups) != 1:
            raise InputError(
                f"Expected one Cell Ranger matrix in this HDF5 file, but found {len(groups)}. "
                "An AnnData file's name must end in .h5ad, and a loom file's in .loom."
            )
        group = file[groups[0]]
        check_declared_size(_count_declared_bytes(group), get_stored_size(path))
        fields = ["features/id", "features/name", "features/feature_type"]
        fields = fields if "features" in group else ["genes", "gene_names"]
        features = pd.DataFrame({column: _read_dataset(group[field]) for column, field in enumerate(fields)})
        barcodes = _read_dataset(group["barcodes"])
        _check_shape(group["shape"][:][::-1], len(barcodes), len(features))
        parts = tuple(group[name][:] for name in ("data", "indices", "indptr"))
    return _convert_10x(
        sparse.csr_array(parts, shape=(len(barcodes), len(features))), features, barcodes, options
    )


def read_10x_directory(path: Path, options: ReadOptions) -> Matrix:
    """Read a directory, or the matrix.mtx in it, whose three files may share a prefix as they do in GEO."""
    import scipy.io

    if path.is_dir():
        # macOS stores a file's metadata under the same name with "._" in front.
        matches = [file for suffix in ("", ".gz") for file in path.glob(f"*matrix.mtx{suffix}")]
        matches = [file for file in matches if not file.name.startswith(".")]
        if (count := len({file.name.removesuffix(".gz") for file in matches})) != 1:
            raise InputError(
                f"Expected one matrix.mtx in this directory, but found {count}. "
                "Name the directory that holds it, such as filtered_feature_bc_matrix, or the file itself."
            )
        path = matches[0]
    features, barcodes = _read_companion(path, "features", "genes"), _read_companion(path, "barcodes")
    gene_count, sample_count, entry_count, *_ = scipy.io.mminfo(path)
    _check_shape((sample_count, gene_count), len(barcodes), len(features))
    check_declared_size(16 * entry_count, get_stored_size(path))
    with pa.input_stream(path) as stream:  # Decompresses by suffix.
        counts = scipy.io.mmread(io.BufferedReader(_TerminatedText(stream), 1 << 20), spmatrix=False).T
    return _convert_10x(counts, features, barcodes[0].to_numpy(), options)


class _TerminatedText(io.RawIOBase):
    """A stream that ends in a newline and has no NUL. SciPy's ``mmread`` segfaults on any other."""

    def __init__(self, stream: pa.NativeFile) -> None:
        self.stream, self.ending = stream, io.BytesIO(b"\n")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.stream.read(len(buffer)) or self.ending.read()
        if b"\0" in data:
            raise InputError("The file is damaged: it contains NUL bytes. Create or download it again.")
        buffer[: len(data)] = data
        return len(data)


def _read_companion(matrix_path: Path, *stems: str) -> pd.DataFrame:
    prefix = matrix_path.name.rpartition("matrix")[0]
    for name in (f"{prefix}{stem}.tsv{suffix}" for stem in stems for suffix in (".gz", "")):
        if (path := matrix_path.with_name(name)).exists():
            return pd.read_csv(path, sep="\t", header=None, dtype=str, na_filter=False)
    raise InputError(
        f"{prefix}{stems[0]}.tsv.gz is missing. It must be in the directory of {matrix_path.name}."
    )


def _convert_10x(counts: Any, features: pd.DataFrame, barcodes: np.ndarray, options: ReadOptions) -> Matrix:
    """The columns of ``features`` are the id and, optionally, the symbol and the type."""
    var = features.filter([0, 2]).rename(columns={0: "gene_ids", 2: "feature_types"})
    var = var.set_axis(features.get(1, features[0]).to_numpy())
    return convert_anndata(Source(counts, pd.DataFrame(index=barcodes), var), options)


def read_loom(path: Path, options: ReadOptions) -> Matrix:
    """Read a loom file, whose dense genes × cells matrix is converted to sparse in batches."""
    with open_hdf5(path) as file:
        if not all(name in file for name in ("matrix", "row_attrs", "col_attrs")):
            raise InputError("This is not a loom file: it lacks matrix, row_attrs or col_attrs.")
        stored_size, (gene_count, sample_count) = get_stored_size(path), file["matrix"].shape
        check_declared_size(_count_declared_bytes(file), stored_size, streamed=True)
        check_declared_size(_BYTES_PER_NAME * (gene_count + sample_count), stored_size)
        var = _read_loom_attributes(file["row_attrs"], gene_count, _SYMBOL_COLUMNS + _ID_COLUMNS)
        obs = _read_loom_attributes(file["col_attrs"], sample_count, _BARCODE_COLUMNS)
        obs = obs.drop(columns=[obs.index.name], errors="ignore")

        def load(dataset: Any) -> Any:
            _check_shape(dataset.shape[::-1], sample_count, gene_count)
            chunk = dataset.chunks[0] if dataset.chunks else 1
            step = max(_LOOM_BATCH_SIZE // (sample_count * chunk), 1) * chunk  # Decompress each chunk once.
            batches = [
                sparse.csr_array(dataset[start : start + step]) for start in range(0, gene_count, step)
            ]
            return convert_values(sparse.vstack(batches, format="csr").T)

        return convert_anndata(Source(file["matrix"], obs, var, dict(file.get("layers", {}))), options, load)


def _read_loom_attributes(group: Any, length: int, name_columns: tuple[str, ...]) -> pd.DataFrame:
    """Return the one-dimensional attributes, indexed by a conventional or else the most distinct text one."""
    columns = {
        name: _read_dataset(element)
        for name, element in group.items()
        if getattr(element, "shape", None) == (length,) and not element.dtype.names
    }
    frame = pd.DataFrame(columns, index=pd.RangeIndex(length))
    distinct = {name: len(set(values)) for name, values in columns.items() if values.dtype.kind == "O"}
    candidates = [
        name for name, count in distinct.items() if 2 * count > length or vocabulary.is_name_header(name)
    ]
    fallback = max(
        candidates, key=lambda name: (vocabulary.is_name_header(name), distinct[name]), default=None
    )
    chosen = _find_column(frame, name_columns) or fallback
    return frame if chosen is None else frame.set_index(chosen, drop=False)


def _read_dataset(dataset: Any) -> np.ndarray:
    values = dataset[:]
    return np.array(list(map(bytes.decode, values.tolist())), object) if values.dtype.kind in "SO" else values
