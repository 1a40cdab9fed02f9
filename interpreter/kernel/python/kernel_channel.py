"""Requests from the host, and the frames that go back amid a cell's output."""

from __future__ import annotations

import json
import os
import select
import threading
from typing import Any, Iterator

PIECE = 4000  # with its marker, under what a pipe writes at once
FIRST, LAST = 1, 2


class Channel:
    """Keeps its own descriptors, so that a cell may do as it likes with 0, 1 and 2."""

    def __init__(self) -> None:
        self._input, self._stdout, self._stderr = os.dup(0), os.dup(1), os.dup(2)
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        self._pid = os.getpid()
        self._marker = b""
        self._lock = threading.RLock()

    def in_forked_child(self) -> bool:
        return os.getpid() != self._pid

    def requests(self) -> Iterator[dict[str, Any]]:
        """Yields each request from the host, until the input ends."""
        for line in open(self._input, "rb"):
            try:
                yield json.loads(line)
            except ValueError:
                continue  # blank, or cut short by a pause

    def greet(self, token: str) -> None:
        """Marks later frames with the token of a new call, and tells that call that the kernel is ready."""
        with self._lock:
            self._marker = b"\0" + token.encode()
            self.announce("ready")

    def announce(self, word: str) -> None:
        """Marks the same moment on both streams."""
        self._write(self._stdout, word.encode())
        self._write(self._stderr, word.encode())

    def send(self, kind: str, body: object) -> None:
        """Sends a message with a JSON body."""
        self._write(self._stdout, kind.encode() + b" " + encode(body))

    def _write(self, descriptor: int, message: bytes) -> None:
        """Writes a message as frames, each small enough that no other writer can split it."""
        with self._lock:
            for start in range(0, len(message), PIECE):
                flags = FIRST * (start == 0) + LAST * (start + PIECE >= len(message))
                frame = b"%s%d%s\n" % (self._marker, flags, message[start : start + PIECE])
                while True:
                    try:
                        os.write(descriptor, frame)
                        break
                    except BlockingIOError:  # a child has changed the pipe's mode
                        select.select([], [descriptor], [])


def encode(body: object) -> bytes:
    return json.dumps(body, allow_nan=False, ensure_ascii=False).encode(errors="replace")


def shorten(text: str, limit: int) -> str:
    """Cuts the middle out of a text that has more than limit characters."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit} characters left out]\n{text[-limit // 2 :]}"
