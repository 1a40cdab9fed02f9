"""Serves the host's requests: cells on the main thread, and interrupts from another."""

from __future__ import annotations

import _thread
import builtins
import contextlib
import io
import os
import queue
import signal
import sys
import threading
import time
import warnings
from types import ModuleType
from typing import Any, Iterator

import kernel_children
import kernel_reseed
from kernel_bash import BashCells
from kernel_cells import Cells, describe
from kernel_channel import Channel
from kernel_display import Display
from kernel_hooks import after_import
from kernel_jupyter import JupyterCells


class Kernel:
    """The state of one interpreter context."""

    def __init__(self, language: str) -> None:
        self._channel = Channel()
        self._display = Display(self._channel)
        self._requests: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._count = 0
        self._old_processes: set[int] = set()
        # A cell is busy from its request to its end, and armed while it may be interrupted.
        self._is_busy = self._is_armed = self._was_interrupted = False

        main = sys.modules["__main__"] = ModuleType("__main__")  # where pickle looks for a cell's classes
        self._namespace = vars(main)
        self._cells: Cells | BashCells | JupyterCells
        if language == "python":
            self._cells = Cells(self._namespace, self._display)
        elif language == "bash":
            self._cells = BashCells()
        else:
            self._cells = JupyterCells(language, self._display)
        setattr(builtins, "display", self._display.display)

    def serve(self) -> None:
        signal.signal(signal.SIGINT, self._on_interrupt)
        threading.Thread(target=self._listen, name="kernel", daemon=True).start()
        while True:
            request = self._requests.get()
            if request["op"] == "hello":
                self._channel.greet(request["token"])
            else:
                self._run(request["code"], request.get("env", {}))

    def _listen(self) -> None:
        """Reads requests on its own thread. It handles interrupts itself, and queues the rest for the main thread."""
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # signals must wake the main thread
        try:
            for request in self._channel.requests():
                if request["op"] == "interrupt":
                    self._interrupt()
                    continue
                if request["op"] == "run":
                    self._old_processes = kernel_children.living()
                    self._is_busy = True
                    self._was_interrupted = False
                self._requests.put(request)
        finally:
            os._exit(1)  # a kernel that cannot read requests is of no use

    def _on_interrupt(self, _signal: int, _frame: object) -> None:
        if self._is_armed:
            self._was_interrupted = True
            raise KeyboardInterrupt

    def _interrupt(self) -> None:
        """Follows up the host's SIGINT, which misses children, and a cell that is in system() or yet to start."""
        if self._was_interrupted:
            kernel_children.interrupt_new(self._old_processes)
        for attempt in range(11):
            if not self._is_busy or self._was_interrupted:
                break
            _thread.interrupt_main()  # this works even while system() ignores the signal
            os.kill(os.getpid(), signal.SIGINT)  # this ends a sleep
            kernel_children.interrupt_new(self._old_processes)
            time.sleep(0.005 * 1.6**attempt)
        self._was_interrupted = False

    def _run(self, code: str, env: dict[str, str]) -> None:
        """Runs one cell, and reports its count, any error, and its end."""
        self._count += 1
        self._channel.send("count", self._count)
        signal.signal(signal.SIGINT, self._on_interrupt)  # the last cell may have set its own
        failure = None
        with _environment(env):
            try:
                try:
                    self._is_armed = True
                    self._evaluate(code)
                finally:
                    self._is_armed = False
            except BaseException as error:
                self._is_armed = False  # a second interrupt may have cut the finally short
                failure = error
        for stream in sys.stdout, sys.stderr:
            with contextlib.suppress(Exception):
                stream.flush()
        if self._channel.in_forked_child():
            os._exit(_exit_status(failure))
        if failure is not None:
            self._channel.send("error", describe(failure))
            with contextlib.suppress(Exception):
                self._display.discard_figures()
        self._is_busy = False
        self._channel.announce("done")

    def _evaluate(self, code: str) -> None:
        value = self._cells.evaluate(code, f"<cell-{self._count}>")
        if value is not None:
            self._namespace["_"] = value
            self._display.show(value, is_main=True)
        self._display.show_figures()


def _exit_status(failure: BaseException | None) -> int:
    """Returns the status for a forked child that has reached the end of its cell."""
    if isinstance(failure, SystemExit) and isinstance(failure.code, int):
        return failure.code
    return 1 if failure else 0


@contextlib.contextmanager
def _environment(added: dict[str, str]) -> Iterator[None]:
    """Adds variables to the environment for the length of one cell."""
    before = {name: os.environ.get(name) for name in added}
    os.environ.update(added)
    yield
    for name, value in before.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _fork_workers(multiprocessing: Any) -> None:
    """Only a forked worker has a cell's functions. Unlike set_start_method, this leaves a cell free to choose."""
    with contextlib.suppress(AttributeError):
        multiprocessing.context._default_context._default_context = multiprocessing.get_context("fork")


def serve() -> None:
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    signal.signal(signal.SIGURG, kernel_reseed.reseed)
    kernel_reseed.watch_generators()
    after_import("multiprocessing", _fork_workers)
    warnings.filterwarnings("ignore", r"This process .* is multi-threaded")  # the other thread is the kernel's
    kernel = Kernel(sys.argv[1])
    sys.argv[:] = [""]
    sys.path.insert(0, "")
    kernel.serve()
