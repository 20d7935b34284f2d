"""The cache's files: a folder for each key, and in it a file for each variant.

A file is a checksum and its data. It appears whole or not at all, so processes need no lock.
"""

import contextlib
import hashlib
import os
import re
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from graphsplit.errors import log_once, summary_of

MAX_BYTES = 2 * 2**30
MAX_VARIANTS = 32
_FORMAT = "v1"
_OURS = re.compile(r"[\w-]+\.(entry|partial)")
_ABANDONED_SECONDS = 3600


class Store:
    def __init__(self, folder: str) -> None:
        self._root = Path(folder, _FORMAT)

    def variants(self, key: str) -> Iterator[tuple[Path, bytes]]:
        """In the order of their names. Damaged ones are removed."""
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
        """Returns what went wrong, if anything."""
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
        """The least recently used go first."""
        found = []
        for path in (path for folder in self._root.glob("*/") for path in _files_in(folder)):
            with contextlib.suppress(OSError):
                found.append(((status := path.stat()).st_mtime, status.st_size, path))
        total = variants = 0
        for used, size, path in sorted(found, reverse=True):
            if path.suffix == ".partial":
                is_spare = time.time() - used > _ABANDONED_SECONDS
            else:
                total, variants = total + size, variants + (path.parent == changed)
                is_spare = total > MAX_BYTES or (path.parent == changed and variants > MAX_VARIANTS)
            if is_spare:
                self.discard(path)
                with contextlib.suppress(OSError):
                    path.parent.rmdir()


def _files_in(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in os.listdir(folder) if _OURS.fullmatch(name)]
    except OSError:
        return []


def _checksum(key: str, data: bytes) -> bytes:
    """It covers the key, so that a file in the wrong place counts as damaged."""
    return hashlib.sha256(key.encode() + data).digest()
