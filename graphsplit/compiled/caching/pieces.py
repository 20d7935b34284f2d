"""Inductor's code for a piece, by the piece's fingerprint."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

from graphsplit._torch.inductor import Artifact, adopt_guards, load_artifact
from graphsplit.compiled.caching import NotStorableError, keys
from graphsplit.compiled.caching.naming import Namer, digest
from graphsplit.compiled.programs.steps import Piece
from graphsplit.declarations.options import Options
from graphsplit.errors import GraphsplitError, log_once
from graphsplit.fusion.discovery import Passes


class PieceCache:
    def __init__(self, options: Options, passes: Passes) -> None:
        self._options, self._passes, self._store = options, passes, keys.store_for(options)
        self._namer = Namer()
        self._context: tuple[str, str] | None = None

    def name_of(self, piece: Piece) -> str:
        """Equal for pieces that torch would compile alike. Raises NotStorableError."""
        if self._context is None:
            options = keys.options_key(self._namer, self._options, self._passes)
            self._context = keys.compiler_key(self._namer), options
        return self._namer.name([self._context[0], piece.fingerprint])

    def load(self, name: str, inputs: Sequence[Any]) -> tuple[Callable[..., Any], Artifact] | None:
        if self._store is None:
            return None
        for path, data in self._store.variants(self._key(name)):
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

    def save(self, name: str, artifact: Artifact) -> None:
        if artifact.data is None:
            raise NotStorableError("torch cannot save Inductor's code for one of its pieces")
        if self._store is not None:
            self._store.write(
                self._key(name), digest(artifact.guards or ""), pickle.dumps(artifact)
            )

    def _key(self, name: str) -> str:
        return f"piece-{digest(f'{self._context} {name}')}"
