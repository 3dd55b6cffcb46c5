"""The command line. Commands import what they need when they run, so that help and mistakes are answered at once."""

import os
import sys
import traceback
from contextlib import suppress
from pkgutil import resolve_name

from jori.infra.errors import RunError, UserError, describe
from jori.infra.escaping import printable_streams
from jori.infra.memory import collect_garbage_less_often
from jori.infra.signals import handling_signals

_COMMANDS = "jori.cli.commands:app"


def main(app: str = _COMMANDS) -> None:
    collect_garbage_less_often()
    status = exit_status(sys.argv[1:], app)
    with suppress(OSError):
        sys.stdout.flush()
    # Everything is closed by now, and the engines' exit hooks would only take a second more, or hang.
    os._exit(status)


@printable_streams()
def exit_status(arguments: list[str], app: str = _COMMANDS) -> int:
    """Run one command: 0 is done, 2 wrong usage, settings or input, and 1 failed."""
    try:
        if odd := next((word for word in arguments if word.encode(errors="ignore").decode() != word), None):
            raise UserError(f"The argument {odd!a} is not UTF-8.")
        with handling_signals():
            resolve_name(app)(arguments, prog_name="jori")
    except SystemExit as stop:
        return int(stop.code or 0)
    except KeyboardInterrupt:
        return 130
    except (UserError, RunError, OSError) as error:
        print(f"jori: {describe(error)}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except Exception:
        traceback.print_exc()
        return 1
    return 0
