"""Find the few lines of a huge log that hold one of many markers, at the speed of grep."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

import numpy as np

_WORD = 8
MIN_MARKER_BYTES = 2 * _WORD - 1
_CHUNK_BYTES = 112 << 10  # It stays in the processor's cache, and malloc reuses its memory.
_MAX_LINE_BYTES = 1 << 13
_HASH_BITS = 16
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class MarkerIndex:
    """Searches for all markers in one pass, where `bytes.find` would take one pass for each.

    Wherever a marker of 15 bytes lies, it covers a whole aligned 8-byte word of the text. So it is
    enough to look up each aligned word among the eight that each marker can begin with.
    """

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers: defaultdict[int, list[tuple[int, bytes, str]]] = defaultdict(list)
        for name in markers:
            marker = name.encode()
            if len(marker) < MIN_MARKER_BYTES:
                raise ValueError(f"the marker {marker!r} is under {MIN_MARKER_BYTES} bytes long")
            for offset in range(_WORD):
                word = int.from_bytes(marker[offset : offset + _WORD], "little")
                self._markers[word].append((offset, marker, name))
        self._words = np.array(sorted(self._markers), np.uint64)
        self._table = np.zeros(1 << _HASH_BITS, bool)
        self._table[_hashes(self._words)] = True

    def find(self, text: bytes) -> Iterator[tuple[int, str]]:
        """A position inside each occurrence of a marker, and the marker, in ascending order."""
        words = np.frombuffer(text, "<u8", len(text) // _WORD)
        likely = np.flatnonzero(self._table.take(_hashes(words), mode="clip"))
        if not likely.size:
            return
        nearest = self._words.take(self._words.searchsorted(words[likely]), mode="clip")
        exact = likely[nearest == words[likely]]
        for position, word in zip((exact * _WORD).tolist(), words[exact].tolist(), strict=True):
            for offset, marker, name in self._markers[word]:
                if text.startswith(marker, position - offset):
                    yield position, name


def _hashes(words: "np.typing.NDArray[np.uint64]") -> "np.typing.NDArray[np.int64]":
    hashes = words * _MULTIPLIER
    hashes >>= np.uint64(64 - _HASH_BITS)
    return hashes.view(np.int64)


def scan(
    file: BinaryIO, index: MarkerIndex, wants_every_line: Callable[[], bool]
) -> Iterator[tuple[bytes, list[str]]]:
    """The lines that hold a marker, and the others while wanted, each with its markers."""
    while chunk := file.read(_CHUNK_BYTES) + file.readline(_MAX_LINE_BYTES):
        if b"\r" in chunk:  # Windows ends lines so, and so does a progress bar.
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        yield from _scan_chunk(chunk, index, wants_every_line)


def _scan_chunk(
    chunk: bytes, index: MarkerIndex, wants_every_line: Callable[[], bool]
) -> Iterator[tuple[bytes, list[str]]]:
    size = len(chunk)
    hits = index.find(chunk)
    (hit, marker), begin = next(hits, (size, "")), 0
    while begin < size:
        if not wants_every_line():
            if hit == size:
                return
            begin = max(begin, chunk.rfind(b"\n", begin, hit) + 1)
        end = chunk.find(b"\n", begin)
        if end < 0:
            end = size
        if hit < end:  # A line can have any length.
            begin = max(begin, hit - _MAX_LINE_BYTES // 2)
        markers = []
        while hit < end:
            markers.append(marker)
            hit, marker = next(hits, (size, ""))
        yield chunk[begin : min(end, begin + _MAX_LINE_BYTES)], markers
        begin = end + 1
