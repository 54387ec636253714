"""The `tvm-tf` command. Each command imports what it needs late, so that `--help` and `run` start at once."""

import contextlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from ..errors import BuildError, Error, GraphError, LoadError, RunError, UnsupportedError, UsageError
from . import terminal
from .commands import app

EXIT_CODES = {UsageError: 2, LoadError: 3, GraphError: 3, UnsupportedError: 4, BuildError: 5, RunError: 6}
EXIT_BUG = 70


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    arguments = sys.argv[1:] if arguments is None else arguments
    terminal.set_up()
    try:
        with terminal.showing_warnings():
            app(list(arguments), prog_name="tvm-tf")
    except Exception as error:
        if terminal.is_debugging():
            raise
        code, message = _explain(error)
        terminal.print_error(message)
        if "--json" in arguments:
            with contextlib.suppress(UsageError), terminal.printing():
                terminal.print_json({"error": {"type": type(error).__name__, "message": message}})
        sys.exit(code)
    sys.exit(os.EX_OK)


def _explain(error: Exception) -> tuple[int, str]:
    if isinstance(error, Error):
        return next((code for kind, code in EXIT_CODES.items() if isinstance(error, kind)), 1), str(error)
    if isinstance(error, MemoryError):
        return EXIT_CODES[BuildError], "This machine has too little memory for the model or its inputs."
    first_line = str(error).strip().partition("\n")[0]
    return EXIT_BUG, (
        f"This is a bug in tvm-tf ({type(error).__name__}: {first_line}). "
        f"Set {terminal.DEBUG}=1 to see the traceback."
    )
