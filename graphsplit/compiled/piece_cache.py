"""Keep Inductor's code for each piece on disk, in a store that the trace cache shares."""

import contextlib
import hashlib
import os
import pickle
import re
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from graphsplit._torch.inductor import Artifact, adopt_guards, caches_are_disabled, load_artifact
from graphsplit.compiled.hashing import (
    NotStorableError,
    StableHasher,
    compiler_key,
    digest,
    options_key,
)
from graphsplit.compiled.program import Piece
from graphsplit.declarations.options import Options
from graphsplit.errors import GraphsplitError, log_once, summary_of
from graphsplit.fusion.discovery import Passes

MAX_BYTES = 2 * 2**30
MAX_VARIANTS = 32
_FORMAT = "v1"
_FILE_NAME = re.compile(r"[\w-]+\.(entry|partial)")
_ABANDONED_SECONDS = 3600


class DiskStore:
    """The cache's files: a folder for each key, and in it a file for each variant.

    A file is a checksum and its data. It appears whole or not at all, so processes need no lock.
    """

    def __init__(self, folder: str) -> None:
        self._root = Path(folder, _FORMAT)

    def variants(self, key: str) -> Iterator[tuple[Path, bytes]]:
        """Yield the path and data of each variant, sorted by name. Damaged files are removed."""
        for path in sorted(_files_in(self._root / key)):
            if path.suffix != ".entry":
                continue
            try:
                whole = path.read_bytes()
            except OSError:
                continue
            if whole[:32] == _checksum(key, whole[32:]):
                yield path, whole[32:]
            else:
                self.discard(path)

    def note_use(self, path: Path) -> None:
        with contextlib.suppress(OSError):
            path.touch()

    def discard(self, path: Path) -> None:
        with contextlib.suppress(OSError):
            path.unlink()

    def write(self, key: str, variant: str, data: bytes) -> str | None:
        """Write one variant. Return what went wrong, or None."""
        partial = self._root / key / f"{uuid.uuid4().hex}.partial"
        try:
            # Entries are code, which nobody else should be able to replace.
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            partial.parent.mkdir(exist_ok=True)
            partial.write_bytes(_checksum(key, data) + data)
            partial.replace(partial.with_name(f"{variant}.entry"))
        except OSError as error:
            self.discard(partial)
            log_once(
                f"cannot write to the cache in {str(self._root.parent)!r} "
                f"({error.strerror or summary_of(error)}), so the next process will compile again. "
                'Name another folder in the "cache_dir" option or in GRAPHSPLIT_CACHE_DIR.'
            )
            return f"the cache cannot be written to ({error.strerror})"
        self._prune(partial.parent)
        return None

    def _prune(self, changed: Path) -> None:
        """Evict the least recently used entries that exceed the limits, and abandoned files."""
        found = []
        for path in (path for folder in self._root.glob("*/") for path in _files_in(folder)):
            with contextlib.suppress(OSError):
                found.append(((status := path.stat()).st_mtime, status.st_size, path))
        total = variants = 0
        for used, size, path in sorted(found, reverse=True):
            if path.suffix == ".partial":
                is_evicted = time.time() - used > _ABANDONED_SECONDS
            else:
                total, variants = total + size, variants + (path.parent == changed)
                is_evicted = total > MAX_BYTES or (
                    path.parent == changed and variants > MAX_VARIANTS
                )
            if is_evicted:
                self.discard(path)
                with contextlib.suppress(OSError):
                    path.parent.rmdir()


def _files_in(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in os.listdir(folder) if _FILE_NAME.fullmatch(name)]
    except OSError:
        return []


def _checksum(key: str, data: bytes) -> bytes:
    """Hash the key with the data, so that a file in the wrong folder counts as damaged."""
    return hashlib.sha256(key.encode() + data).digest()


def store_for(options: Options) -> DiskStore | None:
    """Return the store in `cache_dir`, or None if caching is off."""
    is_on = options.cache_dir is not None and not caches_are_disabled()
    return DiskStore(str(options.cache_dir)) if is_on else None


class PieceCache:
    """Inductor's artifacts by piece, with one variant for each set of guards on the sizes."""

    def __init__(self, options: Options, passes: Passes) -> None:
        self._options, self._passes, self._store = options, passes, store_for(options)
        self._hasher = StableHasher()
        self._context: tuple[str, str] | None = None

    def hash_of(self, piece: Piece) -> str:
        """Return a hash shared by pieces that torch compiles alike, or raise NotStorableError."""
        if self._context is None:
            options = options_key(self._hasher, self._options, self._passes)
            self._context = compiler_key(self._hasher), options
        return self._hasher.hash([self._context[0], piece.fingerprint])

    def load(
        self, piece_hash: str, inputs: Sequence[Any]
    ) -> tuple[Callable[..., Any], Artifact] | None:
        """Return stored code that is valid for `inputs`, and add its guards to Dynamo's."""
        if self._store is None:
            return None
        for path, data in self._store.variants(self._key(piece_hash)):
            try:
                artifact = pickle.loads(data)
                if adopt_guards(artifact, inputs):
                    self._store.note_use(path)
                    return load_artifact(artifact), artifact
            except GraphsplitError as error:
                log_once(f"cannot load from the cache, so each process compiles again: {error}")
            except Exception:
                self._store.discard(path)
        return None

    def save(self, piece_hash: str, artifact: Artifact) -> None:
        if artifact.data is None:
            raise NotStorableError("torch cannot save Inductor's code for one of its pieces")
        if self._store is not None:
            self._store.write(
                self._key(piece_hash), digest(artifact.guards or ""), pickle.dumps(artifact)
            )

    def _key(self, piece_hash: str) -> str:
        return f"piece-{digest(f'{self._context} {piece_hash}')}"
