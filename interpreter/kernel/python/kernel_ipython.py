"""Has IPython, where the image has it, turn a cell with magics into Python."""

from __future__ import annotations

import builtins
import importlib
import importlib.util
import sys
import tempfile
from typing import Any, Callable

from kernel_display import Display


class Magics:
    """Starts IPython only for the first cell that needs it, since that takes longer than to start the kernel."""

    def __init__(self, display: Display, run_command: Callable[[str], int]) -> None:
        self._display, self._run_command = display, run_command
        self._shell: Any = None

    def is_available(self) -> bool:
        return self._shell is not None or importlib.util.find_spec("IPython") is not None

    def to_python(self, code: str) -> str:
        return str(self.shell().transform_cell(code))

    def shell(self) -> Any:
        """Returns IPython's shell, which has the cells' variables. It is what get_ipython gives a cell."""
        if self._shell is None:
            self._shell = self._start()
        return self._shell

    def _start(self) -> Any:
        config = importlib.import_module("traitlets.config").Config()
        config.HistoryManager.enabled = False
        config.InteractiveShell.display_page = True
        shells = importlib.import_module("IPython.core.interactiveshell")
        with tempfile.TemporaryDirectory() as profile:  # or it would leave one in the home directory
            shell = shells.InteractiveShell.instance(
                config=config, ipython_dir=profile, user_module=sys.modules["__main__"], colors="nocolor"
            )

        def system(command: str) -> None:
            shell.user_ns["_exit_code"] = self._run_command(shell.var_expand(command, depth=1))

        def publish(data: dict[str, object], *_args: object, **_options: object) -> None:
            self._display.show_bundle(data, is_main=False)

        def show_traceback(*_args: object, **_options: object) -> None:
            raise  # a magic would print its code's exception, and let the cell go on

        shell.system = system
        shell.display_pub.publish = publish
        shell.showtraceback = show_traceback
        shell.register_magic_function(lambda line: None, "line", "matplotlib")  # figures are always inline
        setattr(builtins, "display", self._display.display)
        return shell
