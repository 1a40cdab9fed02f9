"""Tells a cell's own child processes from those that earlier cells left running."""

from __future__ import annotations

import contextlib
import os
import signal


def living() -> set[int]:
    """Returns the id of every process in the guest."""
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


def interrupt_new(old: set[int], ancestor: int = 0) -> None:
    """Sends SIGINT to each descendant of ancestor, or else of the kernel, that is not in old or below one in old."""
    parents = {}
    for pid in living() - old:
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            parents[pid] = int(stat.read().rpartition(b")")[2].split()[1])
    family = [ancestor or os.getpid()]
    for member in family:
        family += [pid for pid, parent in parents.items() if parent == member]
    for pid in family[1:]:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGINT)
