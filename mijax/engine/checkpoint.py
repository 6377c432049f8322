"""A directory of finished tiles, from which an interrupted run resumes.

Format 2: ``mijax-checkpoint.json`` holds ``format`` and ``fingerprint``. Each tile is a NumPy archive named
``STAGE-INDEX.npz``, followed by the SHA-256 digest of the archive. Its array ``identity`` holds the
fingerprint and the file's name.

Format 1 has no digest and no identity. Its files are only read, and new tiles go into a subdirectory.
"""

import hashlib
import io
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from mijax.core.errors import InputError
from mijax.engine.operands import Columns
from mijax.io.write import PathLike, write_atomically

FORMAT = 2
MANIFEST = "mijax-checkpoint.json"
_DIGEST_BYTES = 32


def compute_fingerprint(settings: Mapping[str, object], *arrays: np.ndarray) -> str:
    """Return a SHA-256 digest of JSON-serialisable settings and of the arrays' types, shapes and values."""
    layout = [(array.dtype.str, array.shape) for array in arrays]
    text = json.dumps([settings, layout], sort_keys=True, default=lambda number: number.item())
    return hash_arrays(text, *arrays)


def hash_arrays(prefix: str, *arrays: np.ndarray) -> str:
    """Return the SHA-256 digest of a text followed by the arrays' bytes in C order."""
    digest = hashlib.sha256(prefix.encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


class Format1Checkpoint:
    """Reads a checkpoint of format 1. Its ``fingerprint`` is None if the manifest is damaged."""

    def __init__(self, directory: Path, fingerprint: str | None) -> None:
        self.directory, self.fingerprint = directory, fingerprint

    def list_indices(self, stage: str) -> list[int]:
        return sorted(int(path.stem[-6:]) for path in self.directory.glob(f"{stage}-{'[0-9]' * 6}.npz"))

    def load(self, stage: str, index: int) -> Columns | None:
        """Return a saved tile, or None if it is absent or fails the archive's own checksums."""
        try:
            with (
                (self.directory / _make_file_name(stage, index)).open("rb") as file,
                np.load(file) as archive,
            ):
                return dict(archive) if archive.zip.testzip() is None else None
        except Exception:  # Damaged zip and npy headers raise errors of a dozen types.
            return None


def open_format_1(directory: PathLike | None) -> Format1Checkpoint | None:
    """Return the format 1 checkpoint in a directory, if it holds one."""
    if directory is None or not (Path(directory).expanduser() / MANIFEST).is_file():
        return None
    directory = Path(directory).expanduser()
    version, fingerprint = _read_manifest(directory)
    return Format1Checkpoint(directory, fingerprint) if version == 1 else None


class Checkpoint:
    """Opens a directory that is new, empty, of format 1, or from a run with the same ``fingerprint``."""

    def __init__(self, directory: PathLike, fingerprint: str) -> None:
        self.directory, self.fingerprint = Path(directory).expanduser(), fingerprint
        if open_format_1(self.directory):
            self.directory /= f"format-2-{fingerprint[:16]}"
        if (self.directory / MANIFEST).exists():
            self._check_manifest()
        # Hidden files, such as one left by a kill during the first write, are never overwritten.
        elif self.directory.exists() and (not self.directory.is_dir() or any(self.directory.glob("[!.]*"))):
            raise InputError(f"{self.directory} is not a checkpoint and is not empty. Name a new directory.")
        self.directory.mkdir(parents=True, exist_ok=True)
        content = json.dumps({"format": FORMAT, "fingerprint": fingerprint}).encode()
        if not (self.directory / MANIFEST).exists() or (self.directory / MANIFEST).read_bytes() != content:
            self._write(MANIFEST, content)

    def load(self, stage: str, index: int) -> Columns | None:
        """Return a saved tile, or None if it is absent, damaged or a copy of another tile."""
        name = _make_file_name(stage, index)
        arrays = _read_tile(self.directory / name)
        return arrays if arrays and arrays.pop("identity").tolist() == [self.fingerprint, name] else None

    def save(self, stage: str, index: int, arrays: Columns) -> None:
        name, archive = _make_file_name(stage, index), io.BytesIO()
        np.savez(archive, allow_pickle=False, identity=np.array([self.fingerprint, name]), **arrays)
        archive.write(hashlib.sha256(archive.getbuffer()).digest())
        self._write(name, archive.getvalue())

    def _write(self, name: str, content: bytes) -> None:
        try:
            with write_atomically(self.directory / name) as temporary:
                temporary.write_bytes(content)
        except OSError as error:
            raise OSError(
                f"Cannot save to the checkpoint {self.directory}: {error.strerror}. Its finished tiles are "
                "intact; fix the cause and run the same command again."
            ) from error

    def _check_manifest(self) -> None:
        version, fingerprint = _read_manifest(self.directory)
        if version != FORMAT:
            raise InputError(
                f"{self.directory} has format {version}, and this mijax reads up to {FORMAT}. Upgrade mijax."
            )
        if fingerprint not in (None, self.fingerprint):
            raise InputError(
                f"The checkpoint {self.directory} belongs to other data or settings. "
                "Repeat the command that made it, or name a new directory."
            )


def _make_file_name(stage: str, index: int) -> str:
    return f"{stage}-{index:06d}.npz"


def _read_tile(path: Path) -> Columns | None:
    content = path.read_bytes() if path.exists() else b""
    archive, digest = content[:-_DIGEST_BYTES], content[-_DIGEST_BYTES:]
    if hashlib.sha256(archive).digest() != digest:
        return None
    with np.load(io.BytesIO(archive)) as arrays:
        return dict(arrays)


def _read_manifest(directory: Path) -> tuple[int, str | None]:
    """Return the format and fingerprint. If the manifest is damaged they are inferred from the tiles."""
    try:
        manifest = json.loads((directory / MANIFEST).read_bytes())
        return manifest["format"], manifest["fingerprint"]
    except (ValueError, KeyError, TypeError):
        paths = sorted(directory.glob("*.npz"))
        if arrays := next(filter(None, map(_read_tile, paths)), None):
            return FORMAT, str(arrays["identity"][0])
        return (1 if paths else FORMAT), None
