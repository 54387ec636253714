"""All that the command prints. Text from a model is shown as it is, and never interpreted."""

import contextlib
import io
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from ..errors import GraphWarning, OptionWarning, UsageError
from ..runtime.text import printable

DEBUG = "TVM_TF_DEBUG"
_WARNINGS = (OptionWarning, GraphWarning)

# Says which long step has begun.
Announce = Callable[[str], None]


def is_debugging() -> bool:
    return os.environ.get(DEBUG, "0") not in ("", "0")


def set_up() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "0" if is_debugging() else "3")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def say(text: str = "", style: str = "") -> None:
    Console(soft_wrap=True).print(Text(printable(text), style))


def print_error(message: str) -> None:
    lines = "\n  ".join(map(printable, message.split("\n")))
    Console(stderr=True, soft_wrap=True).print(Text.assemble(("error: ", "bold red"), lines))


@contextlib.contextmanager
def showing_warnings() -> Iterator[None]:
    """Ours come at the end, since standard error is silenced while a model compiles."""
    ours: list[str] = []
    show = warnings.showwarning

    def sort(message: Any, category: type[Warning], *rest: Any) -> None:
        ours.append(str(message)) if issubclass(category, _WARNINGS) else show(message, category, *rest)

    with warnings.catch_warnings():
        for category in _WARNINGS:
            warnings.simplefilter("always", category)
        warnings.showwarning = sort  # type: ignore[assignment]
        try:
            yield
        finally:
            for text in map(printable, dict.fromkeys(ours)):
                Console(stderr=True, soft_wrap=True).print(Text.assemble(("warning: ", "bold yellow"), text))


def print_json(report: Any) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))


@contextlib.contextmanager
def printing() -> Iterator[None]:
    """Standard output may be a file on a full disk."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        raise  # The reader has seen enough, and Typer ends quietly.
    except OSError as error:
        # Or what is left in the buffer would fail again at exit.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        raise UsageError(f"Cannot write to standard output: {error.strerror}.") from error


def table(
    title: str, rows: Iterable[Sequence[Any]], header: Sequence[str] = (), most: int | None = None
) -> None:
    """Aligned columns, if there are any rows. A name is never wrapped or cut, so that it can be copied."""
    cells = [[printable("" if cell is None else str(cell)) for cell in row] for row in rows]
    if not cells:
        return
    hidden = 0 if most is None else len(cells[most:])
    cells = cells[:most]
    cells = [list(header), *cells] if header else cells
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    text = Text.assemble("\n", (printable(title), "bold"))
    for index, row in enumerate(cells):
        line = "".join(
            f"  {cell}{' ' * (width - cell_len(cell))}" for cell, width in zip(row, widths, strict=True)
        )
        text.append(f"\n{line.rstrip()}", "dim" if header and index == 0 else "")
    if hidden:
        text.append(f"\n  and {hidden:,} more, which --json lists", "dim")
    Console(soft_wrap=True).print(text)


def type_text(dtype: str | None, shape: Sequence[int | str | None] | None) -> str:
    dims = "[...]" if shape is None else f"[{','.join('?' if d is None else str(d) for d in shape)}]"
    return f"{dtype or ''}{dims}"


def size_text(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


@contextlib.contextmanager
def working() -> Iterator[Announce]:
    """Keep libraries' chatter off the terminal, and show there which step is running."""
    with _silence() as stderr:
        console = Console(file=stderr)
        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
        progress = Progress(
            *columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False
        )
        task = progress.add_task("Starting")
        with progress if console.is_terminal else contextlib.nullcontext():
            yield lambda step: progress.update(task, description=printable(step), refresh=True)


@contextlib.contextmanager
def _silence() -> Iterator[TextIO]:
    """Yields the real standard error. TensorFlow's C++ logs to the descriptor whatever it is told."""
    if is_debugging():
        yield sys.stderr
        return
    with open(os.devnull, "w") as nowhere, open(os.dup(2), "w", errors="backslashreplace") as stderr:
        stdout = os.dup(1)
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)
        try:
            yield stderr
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            os.dup2(stdout, 1)
            os.dup2(stderr.fileno(), 2)
            os.close(stdout)
