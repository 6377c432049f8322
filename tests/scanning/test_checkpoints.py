import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mijax
from mijax.engine.screening import ScreenJob
from mijax.scanning import migration

DATA = np.random.default_rng(0).normal(size=(60, 10))
OPTIONS = {"fdr": 1, "tile_size": 3}
TILE_COUNT = 10


@pytest.fixture(scope="module")
def expected():
    return mijax.scan(DATA, **OPTIONS).edges


@pytest.fixture
def computed(monkeypatch):
    """The tiles that this process computes."""
    indices, original = [], ScreenJob.__call__
    monkeypatch.setattr(
        ScreenJob, "__call__", lambda self, index: indices.append(index) or original(self, index)
    )
    return indices


def assert_identical(result, expected):
    pd.testing.assert_frame_equal(result.edges, expected, check_exact=True)


def test_a_run_killed_after_two_tiles_resumes_without_redoing_them(tmp_path, expected, computed):
    np.save(tmp_path / "data.npy", DATA)
    script = f"""
import os, pathlib, signal, time, numpy, mijax
from mijax.engine.screening import ScreenJob
original = ScreenJob.__call__
def die_after_two(self, index):
    while index >= 2:
        if len(list(pathlib.Path("saved").glob("scan-*"))) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.05)
    return original(self, index)
ScreenJob.__call__ = die_after_two
mijax.scan(numpy.load("data.npy"), checkpoint="saved", **{OPTIONS})
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -signal.SIGKILL
    result = mijax.scan(DATA, checkpoint=tmp_path / "saved", **OPTIONS)
    assert len(result.edges) == 45
    assert_identical(result, expected)
    assert sorted(computed) == list(range(2, TILE_COUNT))
    assert result.summary["tiles_resumed"] == 2


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_full_disk_or_an_interrupt_loses_no_saved_tile(tmp_path, expected, computed, monkeypatch, failure):
    write_bytes = Path.write_bytes

    def fail_later(path, content):
        write_bytes(path, content)
        if len(list(tmp_path.glob("scan-*"))) >= 3:
            raise failure

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fail_later)
        with pytest.raises(type(failure)):
            mijax.scan(DATA, checkpoint=tmp_path, **OPTIONS)
    saved = len(list(tmp_path.glob("scan-*")))
    assert saved >= 3
    assert not list(tmp_path.glob(".*"))
    computed.clear()
    assert_identical(mijax.scan(DATA, checkpoint=tmp_path, **OPTIONS), expected)
    assert len(computed) == TILE_COUNT - saved


def test_other_data_settings_formats_and_directorys_raise_and_change_nothing(tmp_path):
    directory = tmp_path / "saved"
    mijax.scan(DATA, checkpoint=directory, **OPTIONS)
    before = {path: path.read_bytes() for path in directory.iterdir()}
    for data, change in [
        (DATA[::-1], {}),
        (DATA, {"bins": 3}),
        (DATA, {"test": "g"}),
        (DATA, {"estimator": "plugin"}),
    ]:
        with pytest.raises(mijax.InputError, match="other data or settings"):
            mijax.scan(data, checkpoint=directory, **OPTIONS, **change)
    assert before == {path: path.read_bytes() for path in directory.iterdir()}
    with pytest.raises(mijax.InputError, match="not a checkpoint"):
        mijax.scan(DATA, checkpoint=tmp_path, **OPTIONS)
    (directory / "mijax-checkpoint.json").write_text(json.dumps({"format": 3, "fingerprint": ""}))
    with pytest.raises(mijax.InputError, match="Upgrade mijax"):
        mijax.scan(DATA, checkpoint=directory, **OPTIONS)


def test_local_workers_give_identical_edges(expected, computed):
    pytest.importorskip("distributed")
    assert_identical(mijax.scan(DATA, workers=1, **OPTIONS), expected)
    assert not computed


def test_each_worker_gets_its_own_gpu():
    pytest.importorskip("distributed")
    from mijax.engine.cluster import make_worker_environments

    assert [worker["CUDA_VISIBLE_DEVICES"] for worker in make_worker_environments(3, ["4", "6"])] == [
        "4",
        "6",
        "4",
    ]


FAILING_WORKER = """
import os, signal
from mijax.engine.screening import ScreenJob
original, done = ScreenJob.__call__, []
def die_on_second(self, index):
    if done:
        os.kill(os.getpid(), signal.SIGKILL)
    done.append(index)
    return original(self, index)
ScreenJob.__call__ = die_on_second
"""


def test_a_cluster_that_loses_a_worker_gives_identical_edges(tmp_path, expected):
    distributed = pytest.importorskip("distributed")
    address_file = tmp_path / "scheduler.json"
    (tmp_path / "failing.py").write_text(FAILING_WORKER)
    common = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    common += ["--scheduler-file", address_file]
    worker = ["worker", "--no-nanny", "--nthreads", "1"]
    commands = [["scheduler", "--port", "0"], worker, [*worker, "--preload", "failing.py"]]
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "dask", *command, *common], cwd=tmp_path, stderr=subprocess.DEVNULL
        )
        for command in commands
    ]
    try:
        with distributed.Client(scheduler_file=os.fspath(address_file), timeout=120) as client:
            client.wait_for_workers(2, timeout=120)
            address = client.scheduler.address
        assert_identical(mijax.scan(DATA, scheduler=address, **OPTIONS), expected)
        assert processes[2].wait(timeout=10) == -signal.SIGKILL
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.parametrize("seed", range(6))
def test_only_damaged_or_misplaced_tiles_are_recomputed(tmp_path, expected, computed, seed):
    rng = np.random.default_rng(seed)
    mijax.scan(DATA, checkpoint=tmp_path, **OPTIONS)
    paths = sorted(tmp_path.glob("scan-*"))
    truncated, empty, replaced, *flipped = damaged = rng.permutation(TILE_COUNT)[:7]
    paths[truncated].write_bytes(paths[truncated].read_bytes()[: rng.integers(1, 900)])
    paths[empty].write_bytes(b"")
    shutil.copy(paths[flipped[0]], paths[replaced])
    for path in [tmp_path / "plan-000000.npz", *(paths[index] for index in flipped)]:
        content = bytearray(path.read_bytes())
        content[rng.integers(len(content))] ^= 1 << rng.integers(8)
        path.write_bytes(content)
    computed.clear()
    assert_identical(mijax.scan(DATA, checkpoint=tmp_path, **OPTIONS), expected)
    assert sorted(computed) == sorted(damaged)


def test_tiles_survive_an_empty_manifest_and_still_identify_their_run(tmp_path, expected):
    mijax.scan(DATA, checkpoint=tmp_path, **OPTIONS)
    (tmp_path / "mijax-checkpoint.json").write_bytes(b"")
    with pytest.raises(mijax.InputError, match="other data or settings"):
        mijax.scan(DATA[::-1], checkpoint=tmp_path, **OPTIONS)
    result = mijax.scan(DATA, checkpoint=tmp_path, **OPTIONS)
    assert_identical(result, expected)
    assert result.summary["tiles_resumed"] == TILE_COUNT


def test_adjusted_scan_resumes_and_rejects_other_covariates(tmp_path):
    options = {**OPTIONS, "covariates": np.arange(60) % 2, "tile_size": 64}
    first, second = (mijax.scan(DATA, checkpoint=tmp_path, **options) for _ in range(2))
    assert_identical(second, first.edges)
    assert (first.summary["tiles_resumed"], second.summary["tiles_resumed"]) == (0, 1)
    with pytest.raises(mijax.InputError, match="other data or settings"):
        mijax.scan(DATA, checkpoint=tmp_path, **options | {"covariates": np.arange(60) // 30})


@pytest.fixture
def released(tmp_path):
    """Checkpoints as the first release saved them, each with some tiles removed."""
    return shutil.copytree(Path(__file__).with_name("checkpoint_format_1"), tmp_path / "saved")


def read_files(directory):
    return {path: path.read_bytes() for path in directory.iterdir() if path.is_file()}


@pytest.mark.parametrize(
    ("name", "data_name", "options", "saved_count"),
    [("scan", "data.csv", {"fdr": 1, "tile_size": 3}, 2), ("screened", "screened.csv", {"tile_size": 16}, 4)],
)
def test_format_1_scan_resumes_with_the_g_test(released, computed, name, data_name, options, saved_count):
    data, before = np.loadtxt(released / data_name, delimiter=","), read_files(released / name)
    result = mijax.scan(data, checkpoint=released / name, **options)
    computed_count = len(computed)
    assert result.summary["tiles_resumed"] == saved_count
    assert result.summary["notes"] == [migration.TEST_NOTE]
    assert len(result.edges)
    assert_identical(result, mijax.scan(data, test="g", **options).edges)
    assert len(computed) == 2 * computed_count + saved_count
    assert (
        mijax.scan(data, checkpoint=released / name, **options).summary["tiles_resumed"]
        == computed_count + saved_count
    )
    assert read_files(released / name) == before


def test_format_1_tiles_that_do_not_apply_are_recomputed_with_a_note(released):
    data, before = np.loadtxt(released / "data.csv", delimiter=",")[::-1], read_files(released / "scan")
    result = mijax.scan(data, checkpoint=released / "scan", **OPTIONS)
    assert result.summary["tiles_resumed"] == 0
    assert migration.UNUSABLE_NOTE in result.summary["notes"]
    assert_identical(result, mijax.scan(data, test="g", **OPTIONS).edges)
    assert read_files(released / "scan") == before
