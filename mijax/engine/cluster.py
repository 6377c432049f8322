"""Start or join a dask.distributed cluster, and run a job on its workers."""

import ast
import functools
import io
import linecache
import logging
import os
import pickle
import socket
import sys
import threading
import time
import traceback
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import cloudpickle
import dask
import distributed
import jax

import mijax
from mijax.core.errors import InputError
from mijax.core.execution import count_usable_cores, get_device_memory, is_cancelled, map_threaded

logger = logging.getLogger(__name__)

#: A job is transferred in parts of at most this size. Dask's msgpack messages are limited to 2 or 4 GiB.
MAX_PART_BYTES = 32 << 20
_LOOPBACK = "127.0.0.1"
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_CONNECT_TIMEOUT_SECONDS = 15
_POLL_INTERVAL_SECONDS = 0.2
_WORKER_CHECK_INTERVAL_SECONDS = 30
# Workers may join after the start, as they do under a batch scheduler.
_MIN_TASKS_IN_FLIGHT = 32
_MAIN_GUARD_REMEDY = (
    "Each worker imports the main script, so the script must be a file and the call must be under "
    '`if __name__ == "__main__":`.'
)


class WorkerResources(NamedTuple):
    """What every connected worker has at least."""

    #: The JAX platform of all workers, or "cpu" if they differ.
    platform: str
    #: The bytes of device memory per worker. Workers that share a GPU divide its memory.
    device_memory: int
    #: The total over all workers.
    thread_count: int


@contextmanager
def connect(
    workers: int | None, scheduler: "str | distributed.deploy.Cluster | distributed.Client | None"
) -> Iterator[distributed.Client]:
    """Yield a client for a new local cluster, an address, a cluster object, or the caller's own client."""
    with ExitStack() as resources:
        if workers is not None:
            _check_main_guard()
        _start_backend_without_preallocation()
        if isinstance(scheduler, distributed.Client):
            yield scheduler
            return
        if workers is not None:
            resources.enter_context(dask.config.set({"distributed.worker.multiprocessing-method": "spawn"}))
            scheduler = resources.enter_context(_start_local_cluster(workers))
        try:
            client = distributed.Client(scheduler, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, TypeError, ValueError) as error:
            raise InputError(
                f"Cannot reach a Dask scheduler at {scheduler}. Give the address that it printed."
            ) from error
        yield resources.enter_context(client)


def _check_main_guard() -> None:
    """Raise if a spawned worker, on importing the main script, would repeat the current call."""
    main = sys.modules["__main__"]
    filename, module_name = getattr(main, "__file__", None), getattr(main.__spec__, "name", "")
    lines = [line for frame, line in traceback.walk_stack(sys._getframe()) if frame.f_globals is vars(main)]
    if not filename or not lines or module_name.endswith("__main__"):
        return
    for node in ast.walk(ast.parse("".join(linecache.getlines(filename)))):
        is_guard = isinstance(node, ast.If) and any(
            word in ast.unparse(node.test) for word in ("__name__", "_process")
        )
        if is_guard and any(node.lineno <= line <= node.end_lineno for line in lines):  # type: ignore[attr-defined]
            return
    raise InputError(
        f"workers= is used without a main guard in {filename}, line {lines[-1]}. {_MAIN_GUARD_REMEDY}"
    )


def _start_backend_without_preallocation() -> None:
    """Start JAX, unless it is running, without reserving 75% of a GPU that other processes may share."""
    is_configured = _PREALLOCATE in os.environ
    os.environ.setdefault(_PREALLOCATE, "false")
    try:
        jax.default_backend()
    finally:
        if not is_configured:
            os.environ.pop(_PREALLOCATE, None)


def make_worker_environments(worker_count: int, gpus: list[str]) -> list[dict[str, str]]:
    """Return the environment variables that assign the GPUs to the workers round-robin."""
    if not gpus:
        return [{} for _ in range(worker_count)]
    return [
        {"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)], _PREALLOCATE: "false"}
        for index in range(worker_count)
    ]


def _list_visible_gpus() -> list[str]:
    if jax.default_backend() != "gpu":
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",") if visible else [str(index) for index in range(jax.local_device_count())]


def _start_local_cluster(worker_count: int) -> distributed.SpecCluster:
    listener = {"host": _LOOPBACK, "dashboard_address": f"{_LOOPBACK}:0"}
    thread_count = max(count_usable_cores() // worker_count, 1)
    options = {**listener, "nthreads": thread_count, "memory_limit": 0, "silence_logs": logging.ERROR}
    nannies = {
        index: {"cls": distributed.Nanny, "options": {**options, "env": environment}}
        for index, environment in enumerate(make_worker_environments(worker_count, _list_visible_gpus()))
    }
    scheduler = {"cls": distributed.Scheduler, "options": {**listener, "port": 0, "dashboard": False}}
    try:
        return distributed.SpecCluster(nannies, scheduler, silence_logs=logging.ERROR)
    except RuntimeError as error:
        raise InputError(f"The workers failed to start ({error}). {_MAIN_GUARD_REMEDY}") from error


def _warn_if_no_workers(client: distributed.Client) -> None:
    if not client.nthreads():
        address = client.scheduler.address
        logger.warning("Waiting for workers: the scheduler has none. Start one with: dask worker %s", address)


def _wait_for_workers(client: distributed.Client) -> None:
    """Block until a worker is connected. A signal interrupts the wait."""

    def poll_scheduler(_: None) -> None:
        _warn_if_no_workers(client)
        while not is_cancelled() and not client.nthreads():
            time.sleep(_POLL_INTERVAL_SECONDS)

    # In a thread, because Dask logs a traceback if an interrupt arrives during one of its calls.
    list(map_threaded(poll_scheduler, [None], threads=1))


def _describe_worker() -> tuple[str, str, int, tuple[str, str | None]]:
    _start_backend_without_preallocation()
    device = socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return mijax.__version__, jax.default_backend(), get_device_memory(), device


def get_worker_resources(client: distributed.Client) -> WorkerResources:
    """Return the platform and device memory for which to size blocks, once a worker is connected."""
    descriptions: dict[str, Any] = {}
    while not descriptions:
        _wait_for_workers(client)
        descriptions = client.run(_describe_worker)
    versions, platforms, memories, devices = zip(*descriptions.values(), strict=True)
    if other_versions := set(versions) - {mijax.__version__}:
        raise InputError(
            f"A worker has mijax {min(other_versions)}, and this process has {mijax.__version__}. "
            "Install the same version on every machine."
        )
    sharing = Counter(
        device for device, platform in zip(devices, platforms, strict=True) if platform != "cpu"
    )
    return WorkerResources(
        platforms[0] if len(set(platforms)) == 1 else "cpu",
        min(memory // max(sharing[device], 1) for memory, device in zip(memories, devices, strict=True)),
        sum(client.nthreads().values()),
    )


class _PartWriter(io.RawIOBase):
    """Stores a byte stream in the scheduler's metadata, as numbered parts."""

    def __init__(self, client: distributed.Client, name: str) -> None:
        self.client, self.name, self.part_count = client, name, 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        part = bytes(data[:MAX_PART_BYTES])
        self.client.set_metadata([self.name, str(self.part_count)], part)
        self.part_count += 1
        return len(part)


class _PartReader(io.RawIOBase):
    """Reads the stream of a ``_PartWriter`` on a worker."""

    def __init__(self, parts: Iterator[bytes]) -> None:
        self.parts, self.current = parts, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if byte_count := self.current.readinto(buffer):
            return byte_count
        self.current = io.BytesIO(next(self.parts, b""))
        return self.current.readinto(buffer)


class _JobCache(distributed.WorkerPlugin):
    """Downloads a job once per worker. A plugin reaches late workers; scattered data dies with its worker."""

    def __init__(self, name: str, part_count: int) -> None:
        self.name, self.part_count = name, part_count

    def setup(self, worker: distributed.Worker) -> None:
        self.worker, self.lock = worker, threading.Lock()
        self.job: Callable[[Any], Any] | None = None

    def load_job(self) -> Callable[[Any], Any]:
        download = functools.partial(
            distributed.utils.sync, self.worker.loop, self.worker.scheduler.get_metadata
        )
        with self.lock:
            if self.job is None:
                _start_backend_without_preallocation()
                parts = (download(keys=[self.name, str(index)]) for index in range(self.part_count))
                self.job = pickle.load(io.BufferedReader(_PartReader(parts)))
            return self.job


def _run_cached_job(name: str, argument: object) -> Any:
    return distributed.get_worker().plugins[name].load_job()(argument)  # type: ignore[attr-defined]


@contextmanager
def distribute_job[Argument, Result](
    client: distributed.Client, job: Callable[[Argument], Result]
) -> Iterator[tuple[Callable[[Argument], Result], int]]:
    """Yield a blocking function that runs ``job(argument)`` on a worker, and the number of concurrent calls.

    ``job`` may be of any size, and each worker downloads it once. ``argument`` is sent with every call. In a
    thread of ``map_threaded``, a call stops waiting when the results are no longer consumed.
    """
    name = f"mijax-{uuid.uuid4().hex}"
    next_worker_check = time.monotonic() + _WORKER_CHECK_INTERVAL_SECONDS

    def compute(argument: Argument) -> Result:
        nonlocal next_worker_check
        # In a partial, Dask cannot mistake the argument for a key or a task.
        task = functools.partial(_run_cached_job, name, argument)
        future, done = client.submit(task, key=f"{name}-{uuid.uuid4().hex}"), threading.Event()
        future.add_done_callback(lambda _: done.set())
        while not done.wait(_POLL_INTERVAL_SECONDS):
            if is_cancelled():
                future.cancel()
                raise CancelledError
            if time.monotonic() > next_worker_check:
                next_worker_check = time.monotonic() + _WORKER_CHECK_INTERVAL_SECONDS
                _warn_if_no_workers(client)
        if future.cancelled():
            raise ConnectionError("The connection to the Dask scheduler was lost. Restart it and run again.")
        return future.result()

    def call_if_connected(method: Callable[..., Any], *arguments: Any) -> None:
        if client.status == "running":
            method(*arguments)

    _wait_for_workers(client)
    with ExitStack() as cleanup:
        cleanup.callback(call_if_connected, client.set_metadata, name, None)
        writer = _PartWriter(client, name)
        with io.BufferedWriter(writer, MAX_PART_BYTES) as stream:
            cloudpickle.dump(job, stream, protocol=5)
        client.register_plugin(_JobCache(name, writer.part_count), name=name)
        cleanup.callback(call_if_connected, client.unregister_worker_plugin, name)
        yield compute, max(2 * sum(client.nthreads().values()), _MIN_TASKS_IN_FLIGHT)
