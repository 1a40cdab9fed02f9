"""Passes cells on to one of the image's Jupyter kernels."""

from __future__ import annotations

import atexit
import functools
import importlib
import json
import os
import queue
import re
import subprocess
import sys
from typing import Any

import kernel_interrupts
from kernel_cells import CellError
from kernel_display import Display

NO_KERNEL = "the image has no kernel for it"  # the host looks for these words
COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class JupyterCells:
    def __init__(self, language: str, display: Display) -> None:
        self._display = display
        try:
            jupyter = importlib.import_module("jupyter_client")
        except ImportError:
            sys.exit(f"{NO_KERNEL}; install jupyter_client and one of Jupyter's kernels")
        specs = jupyter.kernelspec.KernelSpecManager().get_all_specs()
        names = [name for name, found in specs.items() if language in (name, found["spec"]["language"].lower())]
        if not names:
            sys.exit(f"{NO_KERNEL}; its Jupyter kernels are: {', '.join(specs) or 'none'}")
        self._is_r = specs[min(names)]["spec"]["language"] == "R"
        self._environment = dict(os.environ)
        self._manager = jupyter.KernelManager(kernel_name=min(names))
        self._manager.start_kernel(stdout=subprocess.DEVNULL)
        self._client = self._manager.client()
        self._client.start_channels()
        self._client.wait_for_ready()
        atexit.register(self._manager.cleanup_resources)

    def evaluate(self, code: str, _filename: str) -> object:
        if self._is_r:
            self._pass_environment_to_r()
        failure: BaseException | None = None
        self._interrupts_sent = 0
        with kernel_interrupts.deferred() as interrupts:
            request = self._client.execute(code, allow_stdin=False, stop_on_error=False)
            message = self._next_message(request, [])  # Jupyter's kernels drop an interrupt until they are busy
            while message["content"].get("execution_state") != "idle":
                if message["msg_type"] == "error":
                    failure = _error_of(message["content"])
                else:
                    self._show(message["msg_type"], message["content"])
                message = self._next_message(request, interrupts)
            while self._client.shell_channel.msg_ready():  # the replies say no more than the messages have
                self._client.get_shell_msg()
        if failure:
            raise failure
        return None

    def _pass_environment_to_r(self) -> None:
        """Gives R this cell's variables, and takes back the last one's. Jupyter's protocol has no word for that."""
        quote = functools.partial(json.dumps, ensure_ascii=False)
        changed = os.environ.items() - self._environment.items()
        calls = [f"Sys.setenv({quote(name)} = {quote(value)})" for name, value in changed]
        calls += [f"Sys.unsetenv({quote(name)})" for name in self._environment.keys() - os.environ.keys()]
        self._environment = dict(os.environ)
        if calls:
            self._client.execute("\n".join(calls), silent=True, stop_on_error=False)

    def _next_message(self, request: str, interrupts: list[int]) -> Any:
        while True:
            if len(interrupts) > self._interrupts_sent:
                self._interrupts_sent = len(interrupts)
                self._manager.interrupt_kernel()
            try:
                message = self._client.get_iopub_msg(timeout=0.05)
            except queue.Empty:
                if not self._manager.is_alive():
                    os._exit(1)  # the host starts the context again
                continue
            if message["parent_header"].get("msg_id") == request:
                return message

    def _show(self, kind: str, content: dict[str, Any]) -> None:
        if kind == "stream":
            print(content["text"], end="", file=sys.stderr if content["name"] == "stderr" else sys.stdout)
        elif kind in ("display_data", "execute_result"):
            self._display.show_bundle(content["data"], is_main=kind == "execute_result")


def _error_of(content: dict[str, Any]) -> CellError:
    return CellError(content["ename"], content["evalue"], COLOURS.sub("", "\n".join(content["traceback"])))
