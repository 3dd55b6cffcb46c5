"""The failures that get one plain message instead of a traceback."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from jori.infra.escaping import printable

if TYPE_CHECKING:  # `jori --help` imports this module, and must not wait for pydantic
    from jori.schemas.train import TrainSettings


class UserError(Exception):
    """Wrong usage, settings or input. Trying again unchanged cannot help."""


class RunError(Exception):
    """The run failed for a known cause outside its input, and can be started again."""


def describe(error: Exception) -> str:
    return printable(f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error)


@contextmanager
def within(part: str, prefix: str = "") -> Iterator[None]:
    """Says which part of the settings a mistake is in. That part's settings are named with `prefix`."""
    try:
        yield
    except UserError as error:
        raise UserError(f"In {part}: {advising_below(prefix, str(error))}") from None


def advising_below(prefix: str, message: str) -> str:
    """Makes the --set flags that a part of a pipeline or an ablation advises into flags for the whole."""
    return re.sub(r"--set '?(?=[a-z])", lambda flag: flag[0] + prefix, message)


@contextmanager
def reading_input() -> Iterator[None]:
    """Before any work, a file that cannot be read is the user's to mend. A store that has gone away is not."""
    try:
        yield
    except ConnectionError:
        raise
    except OSError as error:
        raise UserError(f"Cannot read {describe(error)}") from None


def check_torch(needing: str, *others: str) -> None:
    """Training and local models need the extra `all`: torch, transformers and any `others`. This imports none."""
    if missing := [name for name in ("torch", "transformers", *others) if not find_spec(name)]:
        # pip takes an installed jori's extras from its metadata, whether it came from a folder, a wheel or git.
        raise UserError(
            f"{needing} needs jori's extra `all` (missing: {', '.join(missing)}). "
            "In the environment that has jori, run: pip install 'jori[all]'"
        )


def check_installed(settings: "TrainSettings", *others: str) -> None:
    check_torch("Training", *others, *(["peft"] if settings.lora.rank else []))
