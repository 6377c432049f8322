"""Stream tables to a file that is replaced atomically."""

import hashlib
import itertools
import os
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mijax.core.errors import InputError
from mijax.core.execution import count_usable_cores, make_slices, map_threaded
from mijax.io.base import PathLike

TABLE_SUFFIXES = (".tsv", ".csv", ".txt", ".parquet", ".tsv.gz", ".csv.gz", ".txt.gz")
ROW_BATCH_SIZE = 1 << 16
# Each thread has two batches in flight, so this bounds the memory on a large machine.
_MAX_ENCODING_THREADS = 16
_FORMULA_START = r"^(\s*[-+=@])"


def check_output(path: PathLike, suffixes: Collection[str] = TABLE_SUFFIXES) -> str:
    """Raise if ``path`` cannot be written or has none of ``suffixes``; return its suffix in lower case."""
    path = Path(path).expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a directory. Name a file to write.")
    suffix = max(filter(path.name.lower().endswith, suffixes), key=len, default=None)
    if suffix is None:
        raise InputError(f"The format of {path} is unknown. End its name with: {', '.join(suffixes)}.")
    is_stream, directory = _is_stream(path), path.resolve().parent
    if is_stream and suffix == ".parquet":
        raise InputError(f"{path} is a pipe or device, and Parquet needs a regular file. Write .tsv or .csv.")
    if not is_stream and not directory.is_dir():
        raise InputError(f"Cannot write {path}: the directory {directory} does not exist. Create it first.")
    if not (is_stream or os.access(directory, os.W_OK)) or (path.exists() and not os.access(path, os.W_OK)):
        raise InputError(f"No permission to write {path}. Choose another path.")
    return suffix


def _is_stream(path: Path) -> bool:
    return path.exists() and not path.is_file() and not path.is_dir()


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path, which replaces ``path`` durably if the block succeeds.

    The temporary name depends only on the target, so the next write removes what a killed process left.
    A pipe or device cannot be replaced: it is yielded itself.
    """
    target = Path(path).expanduser()
    if _is_stream(target):
        yield target
        return
    target = target.resolve()  # Write through a symbolic link instead of replacing it.
    digest = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12]
    temporary = target.with_name(f".partial-{digest}{target.suffix}")
    with _create_locked(temporary):
        try:
            yield temporary
            _sync(temporary, os.O_RDWR)
            if target.exists():
                shutil.copymode(target, temporary)
            temporary.replace(target)
        except BaseException:
            temporary.unlink(missing_ok=True)
            raise
    with suppress(OSError):  # Windows and some network file systems cannot sync a directory.
        _sync(target.parent, os.O_RDONLY)


@contextmanager
def _create_locked(path: Path) -> Iterator[None]:
    """Create ``path`` and hold its lock. Wait for a running writer, and remove the file of a dead one."""
    if sys.platform == "win32":  # It has no flock, and cannot rename an open file.
        path.unlink(missing_ok=True)
        yield
        return
    import fcntl

    while True:
        # Not tempfile, whose files are private to their owner regardless of the umask.
        is_new = not os.path.lexists(path)
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | (os.O_CREAT | os.O_EXCL) * is_new, 0o666)
        except (FileExistsError, FileNotFoundError):
            if not path.parent.is_dir():
                raise
            continue  # Another writer created or renamed it after the check.
        try:
            with suppress(OSError):  # Some cluster file systems have no locks.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if not _is_open_file(path, descriptor):
                continue  # Another writer renamed or removed it first.
            if is_new:
                yield
                return
            path.unlink()
        finally:
            os.close(descriptor)


def _is_open_file(path: Path, descriptor: int) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(path.lstat(), os.fstat(descriptor))
    return False


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_table(batches: Iterable[pa.Table], path: PathLike, *, header: bool = True) -> int:
    """Stream tables of one schema to a TSV, CSV or Parquet file, by suffix, and return the row count.

    There must be at least one table, which may be empty, to supply the schema.
    """
    suffix = check_output(path)
    batches = iter(batches)
    first = next(batches)
    batches = _merge_small_batches(itertools.chain([first], batches))
    with write_atomically(path) as temporary:
        if suffix == ".parquet":
            return _write_parquet(batches, first.schema, temporary)
        return _write_text(batches, first.column_names if header else [], temporary, suffix)


def write_frame(frame: pd.DataFrame, path: PathLike, *, header: bool = True) -> int:
    """Write a DataFrame's columns as :func:`write_table` does."""
    return write_table([pa.Table.from_pandas(frame, preserve_index=False)], path, header=header)


def _merge_small_batches(batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Yield non-empty tables, all but the last with at least ``ROW_BATCH_SIZE`` rows."""
    pending, row_count = [], 0
    for batch in filter(len, batches):
        pending.append(batch)
        row_count += len(batch)
        if row_count >= ROW_BATCH_SIZE:
            yield pa.concat_tables(pending)
            pending, row_count = [], 0
    if pending:
        yield pa.concat_tables(pending)


def _write_parquet(batches: Iterable[pa.Table], schema: pa.Schema, path: Path) -> int:
    import pyarrow.parquet as pq

    # Floats neither repeat nor compress, and the attempt would take most of the time.
    repetitive = [field.name for field in schema if not pa.types.is_floating(field.type)]
    compression = {name: "snappy" if name in repetitive else "none" for name in schema.names}
    # Without the Arrow schema, dictionary-encoded names are read back as strings.
    options = {
        "use_dictionary": repetitive,
        "compression": compression,
        "store_schema": bool(schema.metadata),
    }
    with pq.ParquetWriter(path, schema, **options) as writer:

        def write_batch(batch: pa.Table) -> int:
            writer.write_table(batch)
            return len(batch)

        return sum(map_threaded(write_batch, batches, threads=1))


def _write_text(batches: Iterable[pa.Table], header: list[str], path: Path, suffix: str) -> int:
    encode = partial(
        _encode_rows, separator="," if ".csv" in suffix else "\t", compress=suffix.endswith(".gz")
    )
    slices = (batch[part] for batch in batches for part in make_slices(len(batch), ROW_BATCH_SIZE))
    row_count = 0
    with path.open("wb") as file:
        if header:
            file.write(encode(pa.table([[name] for name in header], names=header))[0])
        for text, count in map_threaded(encode, slices, min(count_usable_cores(), _MAX_ENCODING_THREADS)):
            file.write(text)
            row_count += count
    return row_count


def _encode_rows(table: pa.Table, separator: str, compress: bool) -> tuple[pa.Buffer, int]:
    """Return rows as text, and their count. Gzip members may be concatenated, so each is compressed alone."""
    columns, needs_quotes = [], False
    for column in table.columns:
        data_type = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
        if pa.types.is_string(data_type) or pa.types.is_large_string(data_type):
            column, has_special_characters = _escape_text(column.combine_chunks(), separator)
            needs_quotes |= has_special_characters
        columns.append(column)
    options = pyarrow.csv.WriteOptions(
        include_header=False,
        batch_size=2048,
        delimiter=separator,
        quoting_style="needed" if needs_quotes else "none",
    )
    sink = pa.BufferOutputStream()
    pyarrow.csv.write_csv(pa.table(columns, names=table.column_names), sink, options)
    text = sink.getvalue()
    return pa.Codec("gzip", compression_level=1).compress(text) if compress else text, len(table)


def _escape_text(column: pa.Array, separator: str) -> tuple[pa.Array, bool]:
    """Prefix spreadsheet formulas with an apostrophe, and return whether any value needs quotes."""
    if pa.types.is_dictionary(column.type) and len(column.dictionary) > len(column):
        column = column.dictionary_decode()  # Keeps the cost proportional to the rows.
    encoded = column.dictionary_encode()
    names = encoded.dictionary
    if pc.any(pc.match_substring_regex(names, _FORMULA_START)).as_py():
        is_number = pc.match_substring_regex(names, r"^[-+]?[0-9.]*$")
        names = pc.if_else(is_number, names, pc.replace_substring_regex(names, _FORMULA_START, r"'\1"))
    needs_quotes = pc.any(pc.match_substring_regex(names, f'["\r\n{separator}]')).as_py()
    return names.take(encoded.indices), bool(needs_quotes)
