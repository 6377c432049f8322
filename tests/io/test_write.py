import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from mijax import InputError
from mijax.io.write import ROW_BATCH_SIZE, TABLE_SUFFIXES, check_output, write_atomically, write_table


def make_edges(names, rows=None):
    codes = np.arange(len(names) if rows is None else rows) % len(names)
    source = pa.DictionaryArray.from_arrays(codes, names)
    return pa.table({"source": source, "p": 10.0 ** -np.linspace(0.1, 300, len(codes)), "n": codes})


def read_back(path):
    if path.suffix == ".parquet":
        return pd.read_parquet(path).astype({"source": str})
    separator = "," if ".csv" in path.name else "\t"
    return pd.read_csv(path, sep=separator, dtype={"source": str}, na_filter=False)


@pytest.mark.parametrize("suffix", TABLE_SUFFIXES)
def test_write_table_round_trips_names_and_numbers(tmp_path, suffix):
    names = ["HLA-A", "007", "NA", "-1", "a b", "a,b", "a\tb", 'a"b', "a\nb", "基因"]
    table, path = make_edges(names, ROW_BATCH_SIZE + 20), tmp_path / f"edges{suffix}"
    assert write_table([table[:0], table[:3], table[3:]], path) == len(table)
    assert read_back(path).to_dict("list") == table.to_pydict()


@pytest.mark.parametrize("suffix", [".tsv", ".csv.gz", ".parquet"])
def test_write_table_writes_header_without_rows(tmp_path, suffix):
    assert write_table([make_edges(["A"], 0)], tmp_path / f"edges{suffix}") == 0
    assert list(read_back(tmp_path / f"edges{suffix}")) == ["source", "p", "n"]


def test_write_table_does_not_quote_plain_names(tmp_path):
    write_table([pa.table({"source": ["TP53", None], "mi": [0.5, 1e-300]})], tmp_path / "edges.TSV")
    assert (tmp_path / "edges.TSV").read_text() == "source\tmi\nTP53\t0.5\n\t1e-300\n"


def test_write_table_escapes_spreadsheet_formulas(tmp_path):
    names = ["=1+1", "@x", "+A1", "-2+3", "\t=A1"]
    write_table([make_edges(names)], tmp_path / "edges.csv")
    assert read_back(tmp_path / "edges.csv")["source"].tolist() == [f"'{name}" for name in names]


@pytest.mark.parametrize("name", ["edges.tsv", "edges.parquet"])
def test_write_table_keeps_old_file_when_interrupted(tmp_path, name):
    def generate_batches():
        yield from [make_edges(["A"])] * 9
        raise KeyboardInterrupt

    (tmp_path / name).write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_table(generate_batches(), tmp_path / name)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(name, "old")]


def test_write_table_keeps_permissions_and_follows_links(tmp_path):
    (tmp_path / "ordinary").touch()
    real, link = tmp_path / "real.tsv", tmp_path / "link.tsv"
    link.symlink_to(real)
    write_table([make_edges(["A"])], link)
    assert link.is_symlink() and real.stat().st_mode == (tmp_path / "ordinary").stat().st_mode
    real.chmod(0o640)
    write_table([make_edges(["A"])], os.fspath(real))
    assert real.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("name", "message"), [("", "is a directory"), ("a.xlsx", ".parquet"), ("no/a.tsv", "does not exist")]
)
def test_check_output_rejects_invalid_paths(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        check_output(tmp_path / name)


def test_write_table_writes_to_fifo(tmp_path):
    os.mkfifo(path := tmp_path / "edges.tsv")
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(path.read_text)
        write_table([pa.table({"source": ["A"]})], path)
    assert received.result() == "source\nA\n" and path.is_fifo()
    os.mkfifo(path := tmp_path / "edges.parquet")
    with pytest.raises(InputError, match="needs a regular file"):
        check_output(path)


def test_write_atomically_removes_partial_file_of_killed_process(tmp_path):
    script = (
        "import os, sys; from mijax.io.write import write_atomically\n"
        "with write_atomically(sys.argv[1]) as path: path.write_text('partial'); os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "edges.tsv"], timeout=120)
    assert [path.name[:9] for path in tmp_path.iterdir()] == [".partial-"]
    write_table([pa.table({"source": ["A"]})], tmp_path / "edges.tsv")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"edges.tsv": "source\nA\n"}


def test_write_atomically_serializes_concurrent_writers(tmp_path):
    def write(letter):
        with write_atomically(tmp_path / "file.txt") as path, path.open("a", buffering=1) as file:
            file.writelines([f"{letter}\n"] * 200)
        return (tmp_path / "file.txt").read_text()

    with ThreadPoolExecutor(4) as pool:
        assert all(text == text[:2] * 200 for text in pool.map(write, "abcdefghijkl"))
    assert [path.name for path in tmp_path.iterdir()] == ["file.txt"]


def test_write_atomically_syncs_file_before_rename_and_directory_after(tmp_path, monkeypatch):
    target, calls = tmp_path / "file.txt", []
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: calls.append((os.fstat(descriptor).st_ino, target.exists()))
    )
    with write_atomically(target) as path:
        path.write_text("content")
    assert calls == [(target.stat().st_ino, False), (tmp_path.stat().st_ino, True)]
