"""Open a transcript that may be compressed with Zstandard, as Codex's older rollouts are."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from afterword._errors import InputError

_ZSTANDARD_MARK = b"\x28\xb5\x2f\xfd"
# A transcript shrinks to about a tenth. A small file that grows far beyond that could fill the memory.
_MOST_GROWTH, _ALWAYS_ALLOWED_BYTES = 200, 32_000_000


@contextmanager
def open_decompressed(path: Path) -> Iterator[BinaryIO]:
    with path.open("rb") as binary:
        if not binary.peek(4).startswith(_ZSTANDARD_MARK):
            yield binary
            return
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd

        limit = max(path.stat().st_size * _MOST_GROWTH, _ALWAYS_ALLOWED_BYTES)
        try:
            with zstd.ZstdFile(binary) as decompressed:
                yield io.BufferedReader(_Limited(decompressed, limit))
        except (zstd.ZstdError, EOFError) as error:
            raise InputError("its compressed data is damaged or cut short. `zstd -d` may recover a part") from error


class _Limited(io.RawIOBase):
    def __init__(self, source: io.BufferedIOBase, limit: int) -> None:
        self._source, self._limit = source, limit

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._source.readinto(buffer)
        if self._source.tell() > self._limit:
            raise InputError(f"it expands to over {self._limit:,} bytes. If that is right, unpack it with `zstd -d`")
        return size
