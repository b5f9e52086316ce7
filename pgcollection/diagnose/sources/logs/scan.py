"""Find the few lines of a huge log that hold one of many markers, at the speed of grep."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sized
from typing import BinaryIO

import numpy as np

_WORD = 8
_CHUNK_BYTES = 112 << 10  # It stays in the processor's cache, and malloc reuses its memory.
_MAX_LINE_BYTES = 1 << 13  # Of a longer one, the part around its marker is read.
_HASH_BITS = 18


class MarkerIndex:
    """Searches for all markers in one pass, where `bytes.find` would take one pass for each.

    Wherever a marker of 15 bytes lies, it covers a whole aligned 8-byte word of the text. So it is
    enough to look up each aligned word among the eight that each marker can begin with.
    """

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers: defaultdict[bytes, list[tuple[int, bytes]]] = defaultdict(list)
        for marker in map(str.encode, markers):
            assert len(marker) >= 2 * _WORD - 1, marker
            for offset in range(_WORD):
                self._markers[marker[offset : offset + _WORD]].append((offset, marker))
        self._table = np.zeros(1 << _HASH_BITS, bool)
        self._table[_hashes(b"".join(self._markers))] = True

    def find(self, text: bytes) -> Iterator[int]:
        """A position inside each occurrence of a marker, in ascending order."""
        for at in (np.flatnonzero(self._table.take(_hashes(text), mode="clip")) * _WORD).tolist():
            for offset, marker in self._markers.get(text[at : at + _WORD], ()):
                if text.startswith(marker, at - offset):
                    yield at

    def scan(self, file: BinaryIO, wanted: Sized) -> Iterator[tuple[bytes, bool]]:
        """Each line with a marker, and the others while `wanted` is not empty; and which it is."""
        while chunk := file.read(_CHUNK_BYTES) + file.readline(_MAX_LINE_BYTES):
            if b"\r" in chunk:  # Windows ends lines so, and so does a progress bar.
                chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            begin, size = 0, len(chunk)
            for hit in (*self.find(chunk), size):
                while begin <= hit and begin < size and (wanted or hit < size):
                    if not wanted:
                        begin = max(begin, chunk.rfind(b"\n", begin, hit) + 1)
                    end = chunk.find(b"\n", begin) % (size + 1)  # The last line may lack one.
                    if hit < end:
                        begin = max(begin, hit - _MAX_LINE_BYTES // 2)
                    yield chunk[begin : min(end, begin + _MAX_LINE_BYTES)], hit < end
                    begin = end + 1


def _hashes(text: bytes) -> "np.typing.NDArray[np.int64]":
    """Fibonacci hashes of the aligned words."""
    hashes = np.frombuffer(text, "<u8", len(text) // _WORD) * np.uint64(0x9E3779B97F4A7C15)
    hashes >>= np.uint64(64 - _HASH_BITS)
    return hashes.view(np.int64)  # type: ignore[no-any-return]
