import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest

import mijax
from docs.command_reference import render_reference
from mijax.cli import main
from mijax.cli.main import run


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = mijax.planted_network(genes=60, samples=120).data
    frame.T.to_csv("genes.tsv.gz", sep="\t")
    return frame


@pytest.fixture
def samples(data):
    table = pd.DataFrame(
        {
            "batch": ["a", "b"] * 60,
            "dose": [1, 2, 3] * 40,
            "high": (data["G0051"] > 8).map({True: "y", False: "n"}),
        }
    )
    table.iloc[::-1].to_csv("samples.csv")
    return table


def assert_file_equals(path, expected):
    actual = pd.read_parquet(path) if path.endswith(".parquet") else pd.read_csv(path)
    expected = expected.astype(dict.fromkeys(expected.select_dtypes("category"), object))
    assert len(actual)
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, rtol=1e-6)


@pytest.mark.parametrize("name", ["edges.csv", "edges.parquet"])
def test_scan_writes_python_result_and_logs_steps(data, capsys, name):
    assert run(["scan", "genes.tsv.gz", "-o", name, "--top", "9"]) == 0
    messages = capsys.readouterr().err
    assert_file_equals(name, mijax.scan(data, top=9).edges)
    for part in ("60 genes × 120 samples", "in rows", "1,770 pairs", "excluded by top=9", "Writing 9 rows"):
        assert part in messages


@pytest.mark.parametrize(
    "arguments",
    [
        "genes.tsv.gz --covariates samples.csv --covariate-columns batch "
        "--against samples.csv --against-in columns --against-columns high,dose",
        "genes.tsv.gz --sample-table samples.csv --covariates batch --against high,dose",
        "cells.h5ad --covariates batch --against high,dose",
    ],
)
def test_scan_takes_sample_columns_from_files_or_annotations(data, samples, tmp_path, arguments):
    (tmp_path / "tfs.txt").write_text("TF01\n")
    anndata.AnnData(data, obs=samples).write_h5ad("cells.h5ad")
    assert run(["scan", "-o", "edges.csv", "--regulators", "tfs.txt", *arguments.split()]) == 0
    assert pd.read_csv("edges.csv")[["source", "target"]].to_numpy().tolist() == [["TF01", "high"]]


def test_scan_passes_reader_and_analysis_options(data, samples):
    table = pd.concat([data.T.add_prefix("tpm."), data.T.add_prefix("length.")], axis=1)
    table.reset_index(names="label").assign(id=range(60)).to_csv(
        "wide.txt", sep=":", decimal=",", index=False
    )
    arguments = "wide.txt --separator : --decimal , --header-row 1 --name-column label --value-columns tpm."
    arguments += (
        " --sample-table samples.csv --groupby batch --top-variable 30 --hidden-factors 1 --test monotone"
    )
    assert run(["scan", "-o", "edges.csv", *arguments.split()]) == 0
    options = {"top_variable": 30, "hidden_factors": 1, "test": "monotone"}
    assert_file_equals("edges.csv", mijax.scan(data, groupby=samples["batch"], **options).edges)


def test_compare_writes_python_result_for_numeric_groups(data, samples):
    arguments = "genes.tsv.gz --sample-table samples.csv --by dose --groups 3,1 --fdr 1 --top 5 -o edges.csv"
    assert run(["compare", *arguments.split()]) == 0
    expected = mijax.compare(data, by=samples["dose"], groups=[3, 1], fdr=1, top=5).edges
    assert_file_equals("edges.csv", expected)


def test_modules_writes_genes_and_scores(data):
    assert (
        run(["modules", "genes.tsv.gz", "-o", "genes.csv", "--scores", "scores.csv", "--min-size", "3"]) == 0
    )
    expected = mijax.find_modules(data, min_size=3)
    assert_file_equals("genes.csv", expected.genes)
    np.testing.assert_allclose(pd.read_csv("scores.csv", index_col="sample"), expected.scores, atol=1e-6)


def test_network_exports_directed_edges_under_input_names(data, tmp_path):
    names = list(data.columns.str.replace("G0051", "G0052"))
    data.T.set_axis(names).to_csv("repeated.csv")
    (tmp_path / "tfs.txt").write_text("TF01\n")
    arguments = "repeated.csv --rename-duplicates --regulators tfs.txt --format pyscenic -o network.csv"
    assert run(["network", *arguments.split()]) == 0
    table = pd.read_csv("network.csv")
    assert (
        set(table["TF"]) == {"TF01"}
        and set(table["target"]) <= set(names)
        and "G0052" in set(table["target"])
    )


def test_scan_writes_header_without_edges(data):
    assert run(["scan", "genes.tsv.gz", "-o", "edges.csv", "--min-mi", "9", "-q"]) == 0
    assert pd.read_csv("edges.csv").shape == (0, 10)


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        ("absent.tsv -o edges.tsv", 1, "absent.tsv"),
        ("genes.tsv.gz -o edges.doc", 1, ".parquet"),
        ("genes.tsv.gz -o nowhere/edges.tsv", 1, "does not exist"),
        ("genes.tsv.gz -o genes.tsv.gz", 1, "is an input file"),
        ("genes.tsv.gz -o edges.tsv --fdr 5", 1, "fdr must"),
        ("genes.tsv.gz -o edges.tsv --covariates batch", 1, "--sample-table"),
        ("genes.tsv.gz -o edges.tsv --groupby samples.csv", 1, "takes one column"),
        ("genes.tsv.gz -o edges.tsv --covariates colons.txt", 1, "--sample-separator"),
        ("genes.tsv.gz -o edges.tsv --against colons.txt", 1, "--against-separator"),
        ("genes.tsv.gz -o edges.tsv --regulators names.txt", 1, "looks transposed"),
        ("genes.tsv.gz -o edges.tsv --against samples.csv", 1, "--against-in columns"),
        ("genes.tsv.gz -o edges.tsv --against names.txt --against-in cols", 2, "--against-in"),
        ("genes.tsv.gz -o edges.tsv --bins many", 2, "--bins"),
        ("genes.tsv.gz", 2, "--output"),
    ],
)
def test_scan_reports_error_in_one_line_and_writes_nothing(
    data, tmp_path, capsys, arguments, exit_code, message
):
    (tmp_path / "names.txt").write_text("S001\nS002\n")
    (tmp_path / "colons.txt").write_text("id:age\nS001:3\nS001:3\n")
    (tmp_path / "samples.csv").write_text("sample,age,sex\nS001,31,f\nS002,45,m\nS003,52,f\n")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert run(["scan", "-q", *arguments.split()]) == exit_code
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_demo_recovers_planted_network(capsys):
    assert run(["demo", "--genes", "150"]) == 0
    assert capsys.readouterr().out.count("found 3 of 3") == 4


def test_report_handles_name_in_both_matrices(data, tmp_path):
    assert (
        run(["scan", "genes.tsv.gz", "--against", "genes.tsv.gz", "-o", "e.csv", "--report", "r.html"]) == 0
    )
    page = (tmp_path / "r.html").read_text()
    assert "<h1>genes.tsv.gz</h1>" in page and "Examples" in page


def test_help_imports_no_numerical_library():
    script = "import sys; from mijax.cli.main import run; run(['--help']); run(['scan', '--help'])\n"
    script += "assert not {'jax', 'numpy', 'pandas'} & set(sys.modules)"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "--regulators" in process.stdout


def test_importing_public_names_starts_no_backend():
    script = "import mijax; [getattr(mijax, name) for name in mijax.__all__]; import jax\n"
    script += "jax.config.update('jax_num_cpu_devices', 3)  # An error once a back end has started."
    subprocess.run([sys.executable, "-c", script], check=True)


def make_environment(home):
    """Return an environment whose user cache is under ``home``, and which imports this checkout."""
    inherited = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    root = os.fspath(Path(mijax.__file__).parents[1])
    return {**inherited, "HOME": str(home), "XDG_CACHE_HOME": str(home), "PYTHONPATH": root}


@pytest.mark.parametrize("flags", [[], ["--no-cache"]])
def test_command_keeps_compilation_cache_unless_disabled(tmp_path, flags):
    script = "import sys; from mijax.cli.main import run; run(sys.argv[1:], owns_process=True)\n"
    script += "import jax; jax.jit(lambda value: value + 1)(1)"
    command = [sys.executable, "-c", script, *flags, "scan", "--help"]
    process = subprocess.run(command, env=make_environment(tmp_path / "home"), capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    assert any((tmp_path / "home").rglob("*-cache")) == (not flags)


def test_trim_cache_removes_oldest_entries(tmp_path, monkeypatch):
    monkeypatch.setattr(main, "MAX_CACHE_BYTES", 25)
    for age in range(4):
        (tmp_path / str(age)).write_bytes(bytes(10))
        os.utime(tmp_path / str(age), (0, 100 - age))
    main._trim_cache(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]


def send_sigterm(arguments, home, wait_until_ready):
    """Start a command, send SIGTERM once, and return its exit code and remaining messages."""
    command = [sys.executable, "-m", "mijax", *arguments]
    with subprocess.Popen(command, env=make_environment(home), stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until_ready(process)
            process.send_signal(signal.SIGTERM)
            messages = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    return process.returncode, messages


def test_sigterm_while_writing_keeps_previous_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mijax.planted_network(genes=1000, samples=24).data.T.to_csv("genes.csv")
    (tmp_path / "edges.tsv.gz").write_text("previous")

    def wait_until_writing(process):
        while process.poll() is None and not any(path.stat().st_size for path in tmp_path.glob(".partial-*")):
            time.sleep(0.005)

    arguments = ["scan", "genes.csv", "--fdr", "1", "--test", "monotone", "-o", "edges.tsv.gz", "-q"]
    assert send_sigterm(arguments, tmp_path / "home", wait_until_writing) == (130, "")
    assert (tmp_path / "edges.tsv.gz").read_text() == "previous" and not list(tmp_path.glob(".partial-*"))


def test_scheduler_without_workers_logs_wait_and_stops_on_sigterm(data, tmp_path):
    distributed = pytest.importorskip("distributed")

    def wait_until_waiting(process):
        assert any("Waiting for workers" in line for line in process.stderr)

    listener = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=0, processes=False, **listener) as cluster:
        arguments = ["scan", "genes.tsv.gz", "-o", "edges.csv", "--scheduler", cluster.scheduler_address]
        assert send_sigterm(arguments, tmp_path / "home", wait_until_waiting) == (130, "")


def test_command_reference_is_current():
    page = Path(mijax.__file__).parents[1] / "docs" / "command.md"
    assert page.read_text(encoding="utf-8") == render_reference(), "Run: python docs/command_reference.py"
