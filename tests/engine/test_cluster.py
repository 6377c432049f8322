import functools
import hashlib
import logging
import subprocess
import sys
import threading

import numpy as np
import pytest

from mijax import InputError
from mijax.core.execution import map_threaded

distributed = pytest.importorskip("distributed")
cluster = pytest.importorskip("mijax.engine.cluster")


@pytest.fixture
def local_cluster():
    """A real scheduler on loopback, at first without workers."""
    options = {
        "host": "127.0.0.1",
        "protocol": "tcp",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_port": 0,
    }
    with distributed.LocalCluster(n_workers=0, processes=False, threads_per_worker=1, **options) as started:
        yield started


def test_on_cluster_transfers_job_in_bounded_parts_to_late_worker(local_cluster, monkeypatch):
    monkeypatch.setattr(cluster, "MAX_PART_BYTES", 1 << 16)
    data = np.random.default_rng(0).random((4, 50_000))
    job = functools.partial(lambda rows, key: hashlib.sha256(rows[key[1]]).hexdigest(), data)
    local_cluster.scale(1)
    scheduler = local_cluster.scheduler
    with cluster.connect(None, local_cluster.scheduler_address) as client:
        with cluster.distribute_job(client, job) as (compute, _):
            assert compute((len, 0)) == hashlib.sha256(data[0]).hexdigest()
            (parts,) = [value for key, value in scheduler.task_metadata.items() if "mijax" in key]
            assert sum(map(len, parts.values())) > data.nbytes
            assert max(map(len, [*parts.values(), *scheduler.worker_plugins.values()])) <= 1 << 16
            local_cluster.scale(0)
            local_cluster.sync(local_cluster._correct_state)
            local_cluster.scale(1)
            assert compute(("row", 3)) == hashlib.sha256(data[3]).hexdigest()
        assert not any(value for key, value in scheduler.task_metadata.items() if "mijax" in key)


def test_get_worker_resources_logs_wait_and_reports_platform(local_cluster, caplog):
    with cluster.connect(None, local_cluster) as client, caplog.at_level(logging.WARNING, "mijax"):
        threading.Timer(0.3, local_cluster.scale, [1]).start()
        resources = cluster.get_worker_resources(client)
    assert "Waiting for workers" in caplog.text and local_cluster.scheduler_address in caplog.text
    assert resources == (cluster.jax.default_backend(), cluster.get_device_memory(), 1)


def test_get_worker_resources_divides_memory_of_shared_gpu(local_cluster, monkeypatch):
    local_cluster.scale(2)
    monkeypatch.setattr(cluster.jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(cluster, "get_device_memory", lambda: 80)
    with cluster.connect(None, local_cluster) as client:
        client.wait_for_workers(2, timeout=60)
        assert cluster.get_worker_resources(client) == ("gpu", 40, 2)


def test_on_cluster_stops_waiting_when_consumer_is_interrupted(local_cluster):
    local_cluster.scale(1)
    with cluster.connect(None, local_cluster) as client, cluster.distribute_job(client, abs) as (compute, _):
        local_cluster.scale(0)
        local_cluster.sync(local_cluster._correct_state)
        started = threading.Event()

        def run(index):
            if index == 0:
                started.wait()
                raise KeyboardInterrupt
            started.set()
            return compute(index)

        with pytest.raises(KeyboardInterrupt):
            list(map_threaded(run, range(2), threads=2))


def test_connect_without_main_guard_raises_one_error(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from mijax.engine.cluster import connect\nprint('start')\nconnect(2, None).__enter__()\n"
    )
    process = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert process.stdout == "start\n" and process.stderr.count("Traceback") == 1
    assert 'if __name__ == "__main__":' in process.stderr.splitlines()[-1]


def test_connect_rejects_invalid_address():
    with pytest.raises(InputError, match="Cannot reach"), cluster.connect(None, "tcp://127.0.0.1:port"):
        pass
