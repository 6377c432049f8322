import pandas as pd
import pytest
import typer
from matplotlib.figure import Figure
from typer.testing import CliRunner

import mijax
from mijax.cli.simulate import simulate
from mijax.plot.sweeps import plot_sweep

JOINT = [[0.4, 0.1], [0.15, 0.35]]


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "joint.csv").write_text(",yes,no\nlow,0.4,0.1\nhigh,0.15,0.35\n")
    (tmp_path / "counts.csv").write_text("4,1\n2,3\n")
    app = typer.Typer()
    app.command()(simulate)
    return lambda arguments: CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_simulate_writes_table_and_figures_for_distribution_file(run_command, tmp_path):
    run_command(
        "joint.csv -o out.csv --sizes 10:30:10,45 --replicates 8192 --tests g --size-adjusted --seed 2"
    )
    rates = pd.read_csv("out.csv").query("distribution == 'power'")
    expected = mijax.sweep([JOINT, JOINT], [10, 20, 30, 45], tests="g", replicates=8192, seed=2)
    assert rates.rejection_rate.tolist() == pytest.approx(expected.rejection_rate[4:].tolist())
    for name in ("size", "power", "adjusted-power"):
        assert (tmp_path / f"out-{name}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("counts.csv", "counts.csv: Probabilities must sum to one"),
        ("--sizes 0", "from 1 to"),
        ("--sizes 10:5:1", "Cannot parse"),
        ("--sizes 1:9999999999:1", "larger step"),
        ("--tests g,calibrate", "Unknown test"),
        ("-o missing/out.tsv", "does not exist"),
        ("joint.csv -o joint.csv", "input file"),
    ],
)
def test_simulate_writes_nothing_for_invalid_arguments(run_command, tmp_path, arguments, message):
    with pytest.raises(mijax.InputError, match=message):
        run_command(arguments)
    assert len(list(tmp_path.iterdir())) == 2


def test_thesis_study_limits_calibrated_test_and_legend_reports_it():
    rates = mijax.thesis_study(
        JOINT,
        range(5, 46),
        replicates=8192,
        tests=["g", "calibrated"],
        calibrated_sizes=3,
        calibrated_replicates=1000,
    )
    ax = plot_sweep(rates, ax=Figure().subplots())
    assert [line.get_label() for line in ax.lines] == ["g", "calibrated (3 sizes × 1,000 replicates)"]
    assert ax.lines[1].get_xdata().tolist() == [5, 15, 45]
    assert ax.lines[0].get_ydata().tolist() == rates.rejection_rate[:41].tolist()
