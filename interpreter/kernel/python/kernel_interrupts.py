"""Lets a cell that runs in another process be interrupted without losing that process's answer."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator


@contextlib.contextmanager
def deferred() -> Iterator[list[int]]:
    """Adds each SIGINT to the list that it yields, and raises KeyboardInterrupt only at the end of the block.

    Raised at any moment, that could drop an answer that has just been read, and the kernel would wait for it forever.
    """
    noted: list[int] = []
    raises = signal.getsignal(signal.SIGINT)

    def note(number: int, _frame: object) -> None:
        noted.append(number)
        with contextlib.suppress(KeyboardInterrupt):
            if callable(raises):
                raises(number, None)  # it tells the kernel that the interrupt has arrived

    signal.signal(signal.SIGINT, note)
    try:
        yield noted
    finally:
        signal.signal(signal.SIGINT, raises)
    if noted:
        raise KeyboardInterrupt
