"""Progress on stderr: a bar on a terminal, and a line now and then in a log. A watcher gets the same."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, Task, TextColumn, TimeElapsedColumn

from jori.infra.escaping import printable

_LOG_LINE_SECONDS = 30


class Watcher(NamedTuple):
    """Neither function may block. A bar is handed over as it starts, to be read whenever the watcher likes."""

    hear: Callable[[str], object]
    follow: Callable[[Task], object]


# Not a context variable, since other threads print too. The innermost watcher gets everything.
_watchers: list[Watcher] = []
_unheard: deque[str] = deque(maxlen=100)


class _Console(Console):
    def print(self, *objects: Any, **options: Any) -> None:
        objects = tuple(printable(line) if isinstance(line, str) else line for line in objects)
        super().print(*objects, **options)
        for line in objects:
            if isinstance(line, str):  # and not a bar being drawn
                (_watchers[-1].hear if _watchers else _unheard.append)(line)


console = _Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


@contextmanager
def watched(watcher: Watcher) -> Iterator[None]:
    """It first hears what was said before there was a watcher."""
    while _unheard:
        watcher.hear(_unheard.popleft())
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.pop()


def status(bar: Task) -> str:
    return f"{bar.description}: {bar.completed:.0f} of {bar.total} {bar.fields['unit']}"


@contextmanager
def progress(label: str, total: int, unit: str = "tasks") -> Iterator[Callable[..., None]]:
    """Yields the function to call after each finished one, or with the number finished."""
    label_column = TextColumn("{task.description}", markup=False)  # a label may be a name from the user's files
    _, *default_columns = Progress.get_default_columns()
    columns = (SpinnerColumn(), label_column, *default_columns, MofNCompleteColumn(), TimeElapsedColumn())
    # Rich would pass on the styles and links in what it redirects.
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
    task = bar.add_task(printable(label), total=total, unit=unit)
    if _watchers:
        _watchers[-1].follow(bar.tasks[0])
    logged = time.monotonic()

    def advance(steps: int = 1) -> None:
        nonlocal logged
        bar.advance(task, steps)
        if not console.is_terminal and time.monotonic() - logged > _LOG_LINE_SECONDS:
            logged = time.monotonic()
            console.print(status(bar.tasks[0]))

    if console.is_terminal:
        bar.start()
    try:
        yield advance
    finally:
        if console.is_terminal:
            bar.stop()
