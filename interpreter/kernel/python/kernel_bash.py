"""Runs cells in one bash, which writes straight to the kernel's outputs."""

from __future__ import annotations

import os
import select
import shlex
import signal
import subprocess
import sys

import kernel_children
import kernel_interrupts
from kernel_cells import CellError

# A cell is sourced, so that its declarations are global and an interrupt can return from it. That takes a signal of
# its own: bash runs SIGINT's trap in the midst of waiting for a program, and after a return from there it runs no more.
LOOP = """
trap : INT
trap 'return 130 2>/dev/null' VTALRM
while :; do
  IFS= builtin read -r -d '' -u {cells} __cell || {{ (($? > 128)) && continue; break; }}
  for _ in 1; do builtin eval "$__cell"; done
  builtin printf '%s\\n' $? >&{statuses}
  builtin set +e
done
"""


class BashCells:
    def __init__(self) -> None:
        self._first_environment = dict(os.environ)
        self._start()

    def _start(self) -> None:
        cells, self._cells = os.pipe()
        self._statuses, statuses = os.pipe()
        loop = LOOP.format(cells=cells, statuses=statuses)
        self._closing = f"{cells}<&- {statuses}>&-"
        self._bash = subprocess.Popen(["bash", "-c", loop], pass_fds=(cells, statuses), env=self._first_environment)
        os.close(cells)
        os.close(statuses)

    def evaluate(self, code: str, _filename: str) -> object:
        if self._bash.poll() is not None:
            os.close(self._cells)
            os.close(self._statuses)
            self._start()
        added = [f"{name}={shlex.quote(value)}" for name, value in os.environ.items() - self._first_environment.items()]
        text = shlex.quote(code.lstrip("\ufeff").replace("\r\n", "\n"))
        command = f"{' '.join(added)} . <(builtin printf %s {text}) {self._closing}"
        earlier = kernel_children.living()
        with kernel_interrupts.deferred() as interrupts:
            with open(self._cells, "wb", closefd=False) as cells:
                cells.write(command.encode() + b"\0")
            while not self._has_answered():
                if interrupts:  # again and again, since each signal returns from only one function
                    self._bash.send_signal(signal.SIGVTALRM)
                    kernel_children.interrupt_new(earlier, self._bash.pid)
            status = self._read_status()
        if status != 0:
            raise CellError("ExitStatus", str(status), "")
        return None

    def _has_answered(self) -> bool:
        """Waits a moment for bash to report a status, or to exit."""
        return bool(select.select([self._statuses], [], [], 0.05)[0]) or self._bash.poll() is not None

    def _read_status(self) -> int:
        if select.select([self._statuses], [], [], 0)[0] and (answer := os.read(self._statuses, 16)):
            return int(answer)
        print("[bash has exited; the next cell gets a new one, without its variables]", file=sys.stderr)
        return self._bash.wait()
