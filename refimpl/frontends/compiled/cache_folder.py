"""A folder of lowered programs inside JAX's persistent cache. Loading one runs no Python."""

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import jax

from refimpl.frontends.lowered import logger

_DIGEST_BYTES = hashlib.sha256().digest_size
_MOST_BYTES = "jax_compilation_cache_max_size"


class CacheFile(NamedTuple):
    """`notes` are plain JSON."""

    notes: Any
    program: bytes = b""


class CacheFolder:
    """A file holds a digest of its key and its content, a line of notes, and a program."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @classmethod
    def in_use(cls) -> "CacheFolder | None":
        settings = jax.config.values
        folder = str(settings["jax_compilation_cache_dir"] or "")
        is_on = settings["jax_enable_compilation_cache"] and settings[_MOST_BYTES] != 0
        return cls(Path(folder, "refimpl")) if is_on and folder and "://" not in folder else None

    def get(self, key: str) -> CacheFile | None:
        try:
            stored = (self._folder / key).read_bytes()
        except OSError:
            return None
        content = stored[_DIGEST_BYTES:]
        if stored[:_DIGEST_BYTES] != _digest(key, content):
            logger.info("ignoring the damaged file %s", self._folder / key)
            return None
        with suppress(OSError):
            os.utime(self._folder / key)
        notes, _, program = content.partition(b"\n")
        return CacheFile(json.loads(notes), program)

    def put(self, key: str, item: CacheFile) -> None:
        content = json.dumps(item.notes).encode() + b"\n" + item.program
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._folder, prefix=".") as drafts:
                (draft := Path(drafts, key)).write_bytes(_digest(key, content) + content)
                draft.replace(self._folder / key)
            self._evict()
        except OSError as error:
            logger.info("the lowered program is not stored: %s", error)

    def discard(self, key: str) -> None:
        with suppress(OSError):
            (self._folder / key).unlink()

    def _evict(self) -> None:
        """JAX counts only its own files against its limit, so this folder is held to it too."""
        budget = jax.config.values[_MOST_BYTES]
        if budget < 0:
            return
        files = {path: path.stat() for path in self._folder.glob("[!.]*")}
        for path in sorted(files, key=lambda path: -files[path].st_mtime_ns):
            budget -= files[path].st_size
            if budget < 0:
                self.discard(path.name)


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()
