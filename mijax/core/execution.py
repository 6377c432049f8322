"""How work is executed: limits on memory and cores, thread pools, compiled kernels and progress bars."""

import functools
import itertools
import math
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

_PROCESS_DIRECTORY = Path("/proc/self")
_DEFAULT_HOST_BYTES = 16 << 30
_DEFAULT_DEVICE_BYTES = 4 << 30

#: Compiler options for a kernel that these threads call. Each device ignores those of the other.
KERNEL_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    # If XLA also splits a kernel's small loops over the cores, a scan takes up to twice as long.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    # Autotuning Triton's matrix products takes many seconds per shape, and cuBLAS is faster.
    "xla_gpu_enable_triton_gemm": False,
}
_thread_state = threading.local()


def get_host_memory() -> int:
    """Return the bytes that this process may use: the least of RAM, its cgroup limits and ``ulimit -v``."""
    if sys.platform == "win32":
        return _DEFAULT_HOST_BYTES
    import resource

    limits = [
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        resource.getrlimit(resource.RLIMIT_AS)[0],
    ]
    for directory in _list_cgroup_directories("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += _read_integers(directory / name)
    return min(limit for limit in limits if limit > 0)


def get_result_memory_limit() -> int:
    """Return the bytes that a result may occupy: half of :func:`get_host_memory`."""
    return get_host_memory() // 2


def get_device_memory() -> int:
    """Return the bytes that JAX may use on its default device, or a default for a CPU."""
    import jax

    statistics = jax.local_devices()[0].memory_stats() or {}
    return statistics.get("bytes_limit") or min(_DEFAULT_DEVICE_BYTES, get_host_memory())


def get_cpu_quota() -> float:
    """Return the smallest CPU quota of this process's cgroups, in cores; infinity if there is none."""
    quotas = [math.inf]
    for directory in _list_cgroup_directories("cpu"):
        values = _read_integers(directory / "cpu.max") or [
            *_read_integers(directory / "cpu.cfs_quota_us"),
            *_read_integers(directory / "cpu.cfs_period_us"),
        ]
        if len(values) == 2:
            quotas.append(values[0] / values[1])
    return min(quotas)


def _list_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the process's cgroup and its ancestors, whose limits all apply, for cgroup v1 and v2."""
    groups = {}
    for line in _read_text(_PROCESS_DIRECTORY / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for line in _read_text(_PROCESS_DIRECTORY / "mountinfo").splitlines():
        fields = line.split()
        root, mount_point, filesystem = fields[3], fields[4], fields[fields.index("-") + 1]
        if filesystem == "cgroup" and controller not in fields[-1].split(","):
            continue
        if path := groups.get(filesystem):
            # A container may mount its own cgroup as the root.
            relative = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
            yield from (Path(mount_point, part) for part in (relative, *relative.parents))


def _read_integers(path: Path) -> list[int]:
    """Return a file's non-negative integers. cgroups write "max" or -1 for no limit."""
    return [int(word) for word in _read_text(path).split() if word.isdigit()]


def _read_text(path: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""


def jit_kernel(function: Callable[..., Any], **jit_options: Any) -> "Kernel":
    """Apply ``jax.jit`` with those of ``KERNEL_OPTIONS`` that the installed XLA accepts.

    The options are checked on the first call, so decorating starts no back end. As with any compiler option,
    JAX does not allow the result to be called inside another ``jit``.
    """
    return Kernel(function, jit_options)


class Kernel:
    """A function that is wrapped in ``jax.jit`` on first use."""

    def __init__(self, function: Callable[..., Any], jit_options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function)
        self._function, self._jit_options = function, jit_options

    @functools.cached_property
    def jitted(self) -> Any:
        """The result of ``jax.jit``, for ``lower`` and its other methods."""
        import jax  # Not at module level: the readers use this module and do not need JAX.

        options = _select_accepted_options(tuple(KERNEL_OPTIONS.items()))
        return jax.jit(self._function, compiler_options=options, **self._jit_options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.jitted(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self._function, self._jit_options)  # A worker checks the options against its own XLA.


@functools.cache
def _select_accepted_options(options: tuple[tuple[str, Any], ...]) -> dict[str, Any]:
    import jax

    def is_accepted(candidates: dict[str, Any]) -> bool:
        try:
            jax.jit(lambda value: value).lower(0.0).compile(candidates)
        except jax.errors.JaxRuntimeError:
            return False
        return True

    if is_accepted(dict(options)):
        return dict(options)
    return {name: value for name, value in options if is_accepted({name: value})}


def count_usable_cores() -> int:
    """Return the core count that the process's CPU affinity and its cgroup's CPU quota allow."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(math.ceil(min(core_count, _get_cached_cpu_quota())), 1)


_get_cached_cpu_quota = functools.cache(get_cpu_quota)


def map_threaded[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int | None = None
) -> Generator[Result]:
    """Yield ``function(item)`` in order, with at most two pending results per thread."""
    threads = threads or count_usable_cores()
    remaining = iter(items)
    cancelled = threading.Event()
    pool = ThreadPoolExecutor(threads, initializer=setattr, initargs=(_thread_state, "cancelled", cancelled))
    try:
        pending = deque(pool.submit(function, item) for item in itertools.islice(remaining, 2 * threads))
        while pending:
            result = pending.popleft().result()
            pending.extend(pool.submit(function, item) for item in itertools.islice(remaining, 1))
            yield result
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)


def is_cancelled() -> bool:
    """Return whether the :func:`map_threaded` call that runs this thread has stopped taking results."""
    return hasattr(_thread_state, "cancelled") and _thread_state.cancelled.is_set()


def make_slices(length: int, step: int) -> list[slice]:
    """Return consecutive slices that cover ``range(length)``."""
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def map_chunks[Result](
    function: Callable[[slice], Result], length: int, step: int, threads: int | None = None
) -> list[Result]:
    """Apply a function to consecutive slices of ``range(length)``."""
    parts = make_slices(length, step)
    return list(
        map_threaded(function, parts, threads) if len(parts) > 1 and threads != 1 else map(function, parts)
    )


@contextmanager
def show_progress(description: str, total: float, enabled: bool | None) -> Iterator[Callable[..., None]]:
    """Yield ``advance(steps=1)``. With ``enabled=None`` the bar appears only in a terminal or notebook."""
    may_be_interactive = "IPython" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if enabled is False or (enabled is None and not may_be_interactive):  # Saves importing rich.
        yield lambda steps=1: None
        return

    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    interactive = console.is_terminal or console.is_jupyter
    with Progress(console=console, transient=interactive, disable=not (enabled or interactive)) as bar:
        task = bar.add_task(description, total=total)
        yield lambda steps=1: bar.advance(task, steps)
