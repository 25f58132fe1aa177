"""Reading one value from a stream, and leaving the stream just after it."""

from __future__ import annotations

import io
import os
from typing import Any

from .._errors import FileError

#: Parts double in size between these. So a short value reads little ahead, and Ctrl-C is noticed.
_LEAST, _MOST = 4 << 10, 1 << 20


class Parts:
    """What the native module reads a stream through.

    It reads ahead and seeks back where that is cheap, and otherwise peeks, if the stream can.
    """

    def __init__(self, stream: Any) -> None:
        self._stream, self._size, self._last = stream, _LEAST, b""
        #: How many bytes are left, if that is cheap to tell.
        self.left: int | None = None
        if type(getattr(stream, "raw", stream)) in (io.FileIO, io.BytesIO) and stream.seekable():
            start = stream.tell()
            self.left = max(stream.seek(0, os.SEEK_END) - start, 0)
            stream.seek(start)
        self._peeks = self.left is None and hasattr(stream, "peek")
        #: How many bytes have been peeked at, and are still in the stream.
        self._peeked = 0

    def next(self, due: int) -> bytes:
        """The caller has used all earlier parts, and is sure to use `due` bytes more."""
        self._take_peeked(0)
        if self._peeks and due < _LEAST:
            self._last = self._stream.peek(1)
            self._peeked = len(self._last)
        else:
            self._last = self._stream.read(min(due if self._peeks else max(due, self._size), _MOST))
            self._size = min(2 * self._size, _MOST)
        if not isinstance(self._last, bytes):
            raise TypeError("the stream must be opened in binary mode, and must block")
        return self._last

    def give_back(self, unused: int) -> None:
        """So many bytes at the end of the last part belong to the next value."""
        if self._peeks:
            self._take_peeked(unused)
        elif unused and getattr(self._stream, "seekable", bool)():
            self._stream.seek(-unused, os.SEEK_CUR)
        elif unused and self._last[-unused:].strip():
            raise FileError(
                "more bytes follow its first value, or that is damaged, and the stream can neither "
                "seek nor peek; wrap it in io.BufferedReader"
            )

    def _take_peeked(self, unused: int) -> None:
        if self._peeked:
            self._stream.read(self._peeked - unused)
            self._peeked = 0
