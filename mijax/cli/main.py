"""The entry point: registers the commands, configures the process, and reports each failure in one line."""

import gc
import hashlib
import logging
import os
import platform
import re
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer

import mijax
from mijax.cli import commands
from mijax.cli.options import expand_groups
from mijax.cli.simulate import simulate
from mijax.core.errors import InputError

EXIT_CODES = {
    0: "Success, even if no edge passed.",
    1: "Invalid input or option value, a missing extra, a failed read or write, or too little memory.",
    2: "A command line that cannot be parsed, such as an unknown or missing option.",
    130: "Stopped by Ctrl-C or SIGTERM. No partial output is left, and a checkpoint can be resumed.",
}
MAX_CACHE_BYTES = 256 << 20

_COMMANDS: dict[str, Callable[..., None]] = {
    "scan": expand_groups(commands.run_scan),
    "compare": expand_groups(commands.run_compare),
    "network": expand_groups(commands.run_network),
    "modules": expand_groups(commands.run_modules),
    "simulate": simulate,
    "demo": commands.run_demo,
}
app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name, command in _COMMANDS.items():
    app.command(name)(command)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"mijax {mijax.__version__}")
        raise typer.Exit


@app.callback()
def _apply_global_options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
    no_cache: Annotated[
        bool, typer.Option("--no-cache", envvar="MIJAX_NO_CACHE", help="Do not use the compilation cache.")
    ] = False,
) -> None:
    """Mutual information between genes, fast and with calibrated p-values."""
    if context.obj["owns_process"]:
        _configure_compilation_cache(is_enabled=not no_cache)


def _configure_compilation_cache(*, is_enabled: bool) -> None:
    """Set JAX's environment variables, which it reads on import and which local workers inherit."""
    if not is_enabled:
        os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
        return
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # After either failure JAX compiles the kernel, so a read-only or damaged cache only costs time.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        import platformdirs

        directory = platformdirs.user_cache_path("mijax") / f"jax-{_identify_processor()}"
        _trim_cache(directory)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory)


def _identify_processor() -> str:
    """Return a digest of the instruction set. Nodes may share a home directory but not AVX-512."""
    features = platform.machine()
    with suppress(OSError), Path("/proc/cpuinfo").open() as file:
        features += next((line for line in file if line.startswith(("flags", "Features"))), "")
    return hashlib.sha256(features.encode()).hexdigest()[:12]


def _trim_cache(directory: Path) -> None:
    """Remove the oldest entries beyond ``MAX_CACHE_BYTES``."""
    with suppress(OSError):
        entries = [(path.stat(), path) for path in directory.iterdir()]
        byte_count = 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            byte_count += status.st_size
            if byte_count > MAX_CACHE_BYTES:
                path.unlink()


@contextmanager
def _log_to_stderr() -> Iterator[None]:
    logger = logging.getLogger("mijax")
    handler, level, propagate = logging.StreamHandler(), logger.level, logger.propagate
    logger.addHandler(handler)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def run(arguments: Sequence[str], *, owns_process: bool = False) -> int:
    """Run a command line and return its exit code. Only if it ``owns_process`` does it configure JAX."""
    state = {"owns_process": owns_process}
    try:
        with _log_to_stderr():
            return (
                app(list(arguments) or ["--help"], prog_name="mijax", standalone_mode=False, obj=state) or 0
            )
    except (InputError, ImportError, OSError) as error:
        return _report_error(re.sub(r" \(in Python, [^)]*\)", "", str(error)), 1)
    except MemoryError:
        return _report_error("Out of memory. Pass --top-variable, or use a machine with more memory.", 1)
    except typer.TyperException as error:
        names = [argument for argument in arguments if argument in _COMMANDS][:1]
        return _report_error(f"{error.format_message()} See: {' '.join(['mijax', *names])} --help", 2)


def main() -> None:
    """Run the ``mijax`` command."""
    # A batch scheduler ends a job with SIGTERM. Handled like Ctrl-C, it leaves no partial file.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Workers may share this process's GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # Imports create many long-lived objects, which the collector would traverse repeatedly.
    gc.set_threshold(1_000_000)
    exit_code = run(sys.argv[1:], owns_process=True)
    gc.freeze()  # Exempts them from the collections at interpreter shutdown.
    sys.exit(exit_code)


def _report_error(message: str, exit_code: int) -> int:
    typer.echo(f"mijax: {' '.join(message.splitlines())}", err=True)
    return exit_code
