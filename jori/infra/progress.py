"""Progress on stderr: a bar on a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

_SECONDS_A_LOG_LINE = 30
console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


@contextmanager
def progress(label: str, total: int, unit: str = "tasks") -> Iterator[Callable[..., None]]:
    """Yields the function to call after each finished one, or with the number finished."""
    columns = (SpinnerColumn(), *Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(label, total=total)
    logged = time.monotonic()

    def advance(steps: int = 1) -> None:
        nonlocal logged
        bar.advance(task, steps)
        if not console.is_terminal and time.monotonic() - logged > _SECONDS_A_LOG_LINE:
            logged = time.monotonic()
            console.print(f"{label}: {bar.tasks[0].completed:.0f} of {total} {unit}")

    if console.is_terminal:
        bar.start()
    try:
        yield advance
    finally:
        if console.is_terminal:
            bar.stop()
