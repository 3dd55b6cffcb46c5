"""The command line. Commands import what they need when they run, so that help and mistakes are answered at once."""

import signal
import sys

from jori.infra.errors import RunError, UserError


def main() -> None:
    from jori.cli.commands import app

    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) != signal.SIG_IGN:  # nohup
            signal.signal(stop, signal.default_int_handler)
    try:
        app()
    except (UserError, RunError) as error:
        _fail(str(error), 2 if isinstance(error, UserError) else 1)
    except OSError as error:
        _fail(describe(error), 1)


def describe(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}" if error.filename else str(error)


def _fail(message: str, status: int) -> None:
    print(f"jori: {message}", file=sys.stderr)
    sys.exit(status)
