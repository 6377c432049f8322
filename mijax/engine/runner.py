"""The tile loop: run numbered jobs on threads or a Dask cluster, saving each result in any checkpoint."""

import functools
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import jax

from mijax.core.errors import InputError, check_integer, import_extra
from mijax.core.execution import count_usable_cores, get_device_memory, map_threaded, show_progress
from mijax.engine.checkpoint import Checkpoint
from mijax.engine.grid import MAX_BLOCK_SIZE
from mijax.engine.operands import Columns
from mijax.io.base import PathLike

if TYPE_CHECKING:
    import distributed

type Job = Callable[[int], Columns]
#: Returns the result of a stage's job from an older checkpoint, or None if the job must run.
type Migration = Callable[[str, int], Columns | None]
type Scheduler = "str | distributed.Client | distributed.deploy.Cluster"


@dataclass(frozen=True)
class RunOptions:
    """Validated options of how to run; :func:`mijax.scan` describes them."""

    checkpoint: PathLike | None = None
    workers: int | None = None
    scheduler: Scheduler | None = None
    tile_size: int | None = None
    progress: bool | None = None

    def __post_init__(self) -> None:
        if self.tile_size is not None:
            check_integer("tile_size", self.tile_size, 1, MAX_BLOCK_SIZE)
        if self.workers is not None:
            check_integer("workers", self.workers, 1, 1024)
            if self.scheduler is not None:
                raise InputError("Pass workers to start a cluster or scheduler to join one, not both.")


class Runner:
    """Use in a ``with`` block. ``compute_fingerprint`` identifies the jobs' results to a checkpoint."""

    def __init__(
        self,
        options: RunOptions,
        compute_fingerprint: Callable[[], str] = str,
        migrate: Migration | None = None,
    ) -> None:
        self.options, self.migrate, self.resumed_count = options, migrate, 0
        self.checkpoint = None
        if options.checkpoint is not None:
            self.checkpoint = Checkpoint(options.checkpoint, compute_fingerprint())
        self.client: distributed.Client | None = None
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        if self.options.workers is not None or self.options.scheduler is not None:
            import_extra("distributed", "cluster")
            from mijax.engine.cluster import connect

            self.client = self._resources.enter_context(connect(self.options.workers, self.options.scheduler))
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def map(self, stage: str, job: Job, count: int) -> Iterator[Columns]:
        """Yield ``job(0) ... job(count - 1)`` in order. ``stage`` names them in the checkpoint."""
        # Closed with the runner, so that an interrupt lets running jobs finish and be saved.
        return self._resources.enter_context(closing(self._iterate_results(stage, job, count)))

    def get_gpu_memory(self) -> int:
        """Return the memory of the GPU that runs the jobs, or 0 for a CPU."""
        if self.client is None:
            return 0 if jax.default_backend() == "cpu" else get_device_memory()
        from mijax.engine.cluster import get_worker_resources

        resources = get_worker_resources(self.client)
        return 0 if resources.platform == "cpu" else resources.device_memory

    def run_once(self, stage: str, compute: Callable[[], Columns]) -> Columns:
        """Return a small result that is computed in this process, and that a resumed run must share."""
        return self._load_or_compute(stage, lambda _: compute(), 0)[0]

    def _iterate_results(self, stage: str, job: Job, count: int) -> Generator[Columns]:
        with (
            self._start_executor(job) as (compute, thread_count),
            show_progress(
                stage.capitalize(), count, self.options.progress if count > 1 else False
            ) as advance,
        ):
            get_result = functools.partial(self._load_or_compute, stage, compute)
            with closing(map_threaded(get_result, range(count), thread_count)) as results:
                for arrays, is_resumed in results:
                    self.resumed_count += is_resumed
                    advance()
                    yield arrays

    def _load_or_compute(self, stage: str, compute: Job, index: int) -> tuple[Columns, bool]:
        if self.checkpoint and (saved := self.checkpoint.load(stage, index)) is not None:
            return saved, True
        migrated = run_job(functools.partial(self.migrate, stage), index) if self.migrate else None
        arrays = compute(index) if migrated is None else migrated
        if self.checkpoint:
            self.checkpoint.save(stage, index, arrays)
        return arrays, migrated is not None

    @contextmanager
    def _start_executor(self, job: Job) -> Iterator[tuple[Job, int]]:
        if self.client is None:
            yield functools.partial(run_job, job), count_usable_cores()
            return
        from mijax.engine.cluster import distribute_job

        with distribute_job(self.client, functools.partial(run_job, job)) as executor:
            yield executor


def run_job[Result](job: Callable[[int], Result], index: int) -> Result:
    with jax.enable_x64(True):  # Threads do not inherit this setting.
        return job(index)
