"""What every reader shares: options, error reporting, size checks and unique names."""

import dataclasses
import io
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from mijax.core.errors import InputError, check_choice, check_integer, format_names, import_extra
from mijax.core.execution import get_host_memory

type PathLike = str | os.PathLike[str]
type Orientation = Literal["rows", "columns"]
type DecimalMark = Literal[".", ","]

#: A file is damaged if it declares more than this multiple of its size. Deflate reaches at most 1,032.
MAX_EXPANSION_RATIO = 10_000
_UNCHECKED_BYTES = 1 << 26
# What precedes the values in a version 1 HDF5 attribute: the variable-length string type, and a scalar
# dataspace or a vector's, whose size is captured. Later versions of the object header have a checksum.
_STRING_ATTRIBUTE = re.compile(
    rb"(?s)\x19\x01[\0\1]\0\x10\0{3}.{12}\0{4}\x01(?:\0{7}|\x01\x01\0{5}(.{8}).{8})"
)
_SEPARATOR_NAMES = {"tab": "\t", r"\t": "\t", "comma": ",", "semicolon": ";", "space": " "}
_UNSUPPORTED_SUFFIXES = {
    (".xls", ".xlsb", ".ods", ".numbers"): "Save it as .xlsx or .csv.",
    (".rds", ".rda", ".rdata", ".h5seurat"): "Export it from R as .h5ad, a 10x directory or a text table.",
    (".zip", ".tar", ".tar.gz", ".tgz", ".xz", ".h5.gz", ".h5ad.gz", ".loom.gz"): "Unpack it first.",
    (".npy", ".npz", ".pkl"): "Load it in Python and pass the array.",
}


@dataclasses.dataclass
class ReadOptions:
    """The validated keyword arguments of :func:`read_matrix`."""

    genes_in: Orientation | None = None
    layer: str | None = None
    categorical: bool = False
    name_column: str | int | None = None
    value_columns: str | Sequence[str] | None = None
    header_row: int | None = None
    separator: str | None = None
    decimal: DecimalMark | None = None
    rename_duplicates: bool = False

    def __post_init__(self) -> None:
        if self.genes_in is not None:
            check_choice("genes_in", self.genes_in, ("rows", "columns"))
        if self.header_row is not None:
            check_integer("header_row", self.header_row, 0)
        if self.decimal not in (None, ".", ","):
            raise InputError(f"decimal must be '.' or ',', not {self.decimal!r}.")
        if self.separator is not None:
            self.separator = _SEPARATOR_NAMES.get(self.separator, self.separator)
            if not isinstance(self.separator, str) or len(self.separator) != 1 or self.separator in '"\r\n':
                raise InputError(
                    f"separator must be a character, tab, comma, semicolon or space, not {self.separator!r}."
                )


def format_option(name: str) -> str:
    """Return an option's spelling in the command and in Python, for an error message."""
    return f"--{name.replace('_', '-')} (in Python, {name}=)"


@contextmanager
def report_read_errors(path: PathLike) -> Iterator[Path]:
    """Yield the path, and convert any failure to read it into an ``InputError`` that names it."""
    file = Path(path).expanduser()
    try:
        if not file.exists():
            raise InputError("There is no such file or directory.")
        for suffixes, remedy in _UNSUPPORTED_SUFFIXES.items():
            if file.name.lower().endswith(suffixes):
                raise InputError(f"This file format cannot be read. {remedy}")
        yield file
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: The file is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except (PermissionError, IsADirectoryError) as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    except MemoryError as error:
        raise InputError(f"{path}: The data does not fit in memory. Use a subset or more memory.") from error
    except ImportError:
        raise
    except Exception as error:  # HDF5, XML, zip and Arrow parsers raise unrelated types on damaged input.
        raise InputError(f"{path}: The file is damaged, or its suffix is wrong ({error}).") from error


def get_stored_size(path: Path) -> int:
    """Return the bytes in a file, or in all files under a directory."""
    return sum(file.stat().st_size for file in (path.rglob("*") if path.is_dir() else [path]))


def check_declared_size(byte_count: int, stored_size: int, *, streamed: bool = False) -> None:
    """Raise if ``byte_count`` is implausible for ``stored_size`` bytes on disk, or exceeds the memory."""
    if byte_count <= _UNCHECKED_BYTES:
        return
    if byte_count > MAX_EXPANSION_RATIO * stored_size:
        raise InputError(
            f"The file is damaged: it declares {byte_count:,} bytes of data but has {stored_size:,}. "
            "Create or download it again."
        )
    if not streamed and byte_count > (limit := get_host_memory()):
        raise InputError(
            f"Reading needs at least {byte_count / 1e9:.1f} GB; the memory limit is {limit / 1e9:.1f} GB. "
            "Use a subset or more memory."
        )


@contextmanager
def open_hdf5(path: Path) -> Iterator[Any]:
    """Yield an ``h5py.File``, after checking for the damage on which libhdf5 crashes or hangs."""
    h5py = import_extra("h5py", "single-cell")

    def check_element(name: bytes) -> None:
        element = h5py.h5o.open(file.id, name)
        attributes = [h5py.h5a.open(element, index=i) for i in range(h5py.h5a.get_num_attrs(element))]
        for item in [element, *attributes] if isinstance(element, h5py.h5d.DatasetID) else attributes:
            # A serialized type is two bytes of header, the class (9 for variable length), and its kind.
            type_class, kind = item.get_type().encode()[2:4]
            if type_class & 0xF == 9 and kind & 0xF > 1:
                raise InputError(
                    f"The file is damaged: {os.fsdecode(name)!r} has an invalid type. Download it again."
                )
            if type_class & 0xF != 9 or item is not element:
                continue
            properties = element.get_create_plist()
            if (offset := element.get_offset()) is not None:
                stream.check_string_lengths(offset, element.get_storage_size())
            elif properties.get_layout() == h5py.h5d.CHUNKED and not properties.get_nfilters():
                element.chunk_iter(lambda chunk: stream.check_string_lengths(chunk.byte_offset, chunk.size))

    with _HeapCheckingFile(path) as stream, h5py.File(stream, "r") as file:
        names = [b"."]
        h5py.h5o.visit(file.id, names.append)
        for name in names:
            check_element(name)
        stream.check_attributes()
        yield file


class _HeapCheckingFile(io.FileIO):
    """A file that checks HDF5's global heaps, which hold variable-length strings, and references to them."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._size, self._read_ranges = os.fstat(self.fileno()).st_size, set[tuple[int, int]]()

    def _read_range(self, start: int, byte_count: int) -> bytes:
        self.seek(min(start, self._size))
        return self.read(min(byte_count, self._size))

    def check_string_lengths(self, start: int, byte_count: int) -> None:
        """Raise if a 16-byte string reference has a length over the file's. libhdf5 would allocate it."""
        references = self._read_range(start, byte_count)
        if (np.frombuffer(references, "<u4", len(references) // 4)[::4] > self._size).any():
            raise InputError("The file is damaged: a string's length is invalid. Download it again.")

    def check_attributes(self) -> None:
        """Check the string attributes in the metadata read so far. h5py does not give their offsets."""
        for start, byte_count in self._read_ranges:
            # A match may extend into the next read.
            for match in _STRING_ATTRIBUTE.finditer(self._read_range(start, byte_count + 48)):
                self.check_string_lengths(
                    start + match.end(), 16 * int.from_bytes(match[1] or b"\1", "little")
                )

    def readinto(self, buffer: Any) -> int:
        """Raise if a heap object has a damaged size, on which libhdf5 loops forever, holding the GIL."""
        view, start, byte_count = memoryview(buffer), self.tell(), 0
        while count := super().readinto(view[byte_count:]):  # One system call reads at most 2 GiB.
            byte_count += count
        self._read_ranges.add((start, byte_count))
        if bytes(view[:5]) == b"GCOL\x01":
            heap = self._read_range(start, int.from_bytes(view[8:16], "little"))
            words = np.frombuffer(heap, "<u8", len(heap) // 8).tolist()
            index, last_index = 2, len(words) - 2
            # An object has a two-word header, with its id and size. Id 0 is the free space at the end.
            while index <= last_index and words[index] & 0xFFFF:
                index += 2 + (words[index + 1] + 7) // 8
            if index > len(words) or (index <= last_index and words[index + 1] < 8 * (len(words) - index)):
                raise InputError(
                    "The file is damaged: its HDF5 string heap is invalid. Create or download it again."
                )
        return byte_count


def make_names_unique(
    names: Iterable[object], id_columns: Iterable[Sequence[object]], *, add_numbers: bool
) -> tuple[list, dict[str, str], list[str]]:
    """Return unique gene names, the original of each changed name, and a note.

    Repeated names get the first of ``id_columns`` that distinguishes them as a suffix. Failing that, all but
    the first get -1, -2, ... as in anndata if ``add_numbers``; otherwise they are an error.
    """
    originals = list(names)
    repeated = np.flatnonzero(pd.Index(originals).duplicated(keep=False)).tolist()
    if not len(repeated):
        return originals, {}, []
    for ids in id_columns:
        renamed = originals.copy()
        for index in repeated:
            renamed[index] = f"{originals[index]}_{ids[index]}"
        if len(set(renamed)) == len(renamed):
            break
    else:
        if not add_numbers:
            raise InputError(
                f"Duplicate variable names: {format_names(dict.fromkeys(originals[i] for i in repeated))}. "
                f"Merge or remove them, choose other names with {format_option('name_column')}, "
                f"or number them with {format_option('rename_duplicates')}."
            )
        renamed, used, occurrences = originals.copy(), set(originals), Counter[object]()
        for index in np.flatnonzero(pd.Index(originals).duplicated()).tolist():
            while renamed[index] in used:
                occurrences[originals[index]] += 1
                renamed[index] = f"{originals[index]}-{occurrences[originals[index]]}"
            used.add(renamed[index])
    changes = {str(new): str(old) for new, old in zip(renamed, originals, strict=True) if new != old}
    return renamed, changes, [f"Genes with a repeated name were renamed: {format_names(changes)}."]
