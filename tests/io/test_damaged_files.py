import gzip
import re
import struct
import zipfile

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
from scipy import sparse

from mijax import InputError, as_matrix, read_matrix

COUNTS = np.random.default_rng(0).poisson(1.5, (6, 9))
FRAME = pd.DataFrame(COUNTS, [f"cell{index}" for index in range(6)], [f"G{index}" for index in range(9)])


def write_matrix(directory, name):
    directory.mkdir(exist_ok=True)
    path = directory / name
    if ".mtx" in name:
        with (gzip.open if name.endswith(".gz") else open)(path, "wb") as file:
            scipy.io.mmwrite(file, sparse.coo_array(COUNTS.T))
        (directory / "features.tsv").write_text("\n".join(FRAME.columns))
        (directory / "barcodes.tsv").write_text("\n".join(FRAME.index))
    elif name.endswith(".h5ad"):
        anndata.AnnData(sparse.csr_matrix(COUNTS), FRAME[[]], FRAME.T[[]]).write_h5ad(path)
    else:
        getattr(FRAME.T, {".xlsx": "to_excel", ".parquet": "to_parquet"}.get(path.suffix, "to_csv"))(path)
    return path


def edit_worksheet(path, edit):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, edit(content) if name.endswith("sheet1.xml") else content)


@pytest.mark.parametrize(
    ("array", "index", "value"), [("indices", 3, 10**6), ("indices", 0, -1), ("indptr", 2, 10**6)]
)
def test_sparse_index_out_of_range_raises(tmp_path, array, index, value):
    path = write_matrix(tmp_path, "cells.h5ad")
    with h5py.File(path, "r+") as file:
        file[f"X/{array}"][index] = value
    in_memory = sparse.csr_array(COUNTS)
    getattr(in_memory, array)[index] = value
    for data in (path, in_memory):
        with pytest.raises(InputError, match="indices are out of range"):
            as_matrix(data)


@pytest.mark.parametrize(
    ("marker", "offset"),
    [pytest.param(b"GCOL", 25, id="heap object size"), pytest.param(b"\x19\1\1\0\x10", 1, id="string type")],
)
def test_damaged_hdf5_metadata_raises(tmp_path, marker, offset):
    path = write_matrix(tmp_path, "cells.h5ad")
    content = bytearray(path.read_bytes())
    content[content.index(marker) + offset] ^= 8
    path.write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        read_matrix(path)


@pytest.mark.parametrize("location", ["contiguous", "chunked", "scalar attribute", "vector attribute"])
def test_damaged_hdf5_string_length_raises_before_allocation(tmp_path, location):
    path, text = write_matrix(tmp_path, "cells.h5ad"), "x" * 77
    with h5py.File(path, "r+") as file:
        if location.endswith("attribute"):
            file["uns"].attrs["names"] = text if location == "scalar attribute" else ["a", "b", text]
        else:
            file["uns"].create_dataset("names", data=["a", "b", text], chunks=location == "chunked" or None)
    content = bytearray(path.read_bytes())
    heap_address = content.rindex(b"GCOL", 0, content.index(text.encode()))
    content[content.index(struct.pack("<IQ", len(text), heap_address)) + 3] = 0xFF
    path.write_bytes(content)
    with pytest.raises(InputError, match="length is invalid"):
        read_matrix(path)


def test_damaged_worksheet_raises(tmp_path):
    path = write_matrix(tmp_path, "book.xlsx")
    edit_worksheet(path, lambda xml: xml[: len(xml) // 2])
    with pytest.raises(InputError, match=r"book\.xlsx: The file is damaged"):
        read_matrix(path)


def test_worksheet_with_wrong_dimension_is_read(tmp_path):
    path = write_matrix(tmp_path, "book.xlsx")
    edit_worksheet(path, lambda xml: re.sub(rb'dimension ref="[^"]*"', b'dimension ref="A1:XFD1048576"', xml))
    np.testing.assert_array_equal(read_matrix(path).values, COUNTS)


def test_10x_directory_ignores_macos_metadata(tmp_path):
    write_matrix(tmp_path, "matrix.mtx.gz")
    (tmp_path / "._matrix.mtx.gz").write_bytes(b"\0\5\x16\7")
    np.testing.assert_array_equal(read_matrix(tmp_path).values.toarray(), COUNTS)


def test_oversized_declared_shape_raises_before_allocation(tmp_path):
    paths = []
    for index, sizes in enumerate(["2000000000 6 1", "9 2000000000 1", "9 6 2000000000"]):
        paths.append(write_matrix(tmp_path / str(index), "matrix.mtx"))
        paths[-1].write_text(f"%%MatrixMarket matrix coordinate integer general\n{sizes}\n1 1 1\n")
    for index, element in enumerate(["X", "X/data", "obs/_index", (6, 2 * 10**9), (2 * 10**9, 9)]):
        paths.append(write_matrix(tmp_path / f"h5ad{index}", "cells.h5ad"))
        with h5py.File(paths[-1], "r+") as file:
            if isinstance(element, tuple):
                file["X"].attrs["shape"] = element
            else:
                del file[element]
                file.create_dataset(element, (2 * 10**9, 9)[: 1 + (element == "X")], "f4", chunks=True)
    paths.append(tmp_path / "cells.loom")
    with h5py.File(paths[-1], "w") as file:
        file.create_dataset("matrix", (2 * 10**9, 6), "f4", chunks=True)
        file.create_group("row_attrs"), file.create_group("col_attrs")
    for path in paths:
        with pytest.raises(InputError, match=r"declares .*,000,"):
            read_matrix(path)


def damage_bytes(content, generator):
    content, index = bytearray(content), generator.integers(len(content))
    match generator.integers(4):
        case 0:
            del content[index:]
        case 1:
            content[index : index + 8] = generator.bytes(8)
        case _:
            content[index] ^= 1 << generator.integers(8)
    return content


@pytest.mark.parametrize(
    ("name", "has_checksum"),
    [
        ("table.csv", False),
        ("table.csv.gz", True),
        ("table.xlsx", True),
        ("table.parquet", False),
        ("matrix.mtx", False),
        ("matrix.mtx.gz", True),
        ("cells.h5ad", False),
    ],
)
def test_random_damage_raises_input_error_or_is_read(tmp_path, name, has_checksum):
    path, generator = write_matrix(tmp_path, name), np.random.default_rng(0)
    content, error_count = path.read_bytes(), 0
    for _ in range(40):
        path.write_bytes(damage_bytes(content, generator))
        try:
            values = sparse.csc_array(read_matrix(path).values).toarray()
        except InputError:
            error_count += 1
        else:
            assert values.shape[1] <= 10 and (not has_checksum or np.array_equal(values, COUNTS))
    assert error_count
