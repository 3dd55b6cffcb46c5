"""One call of `jori.run` or `Output.export`, in the process that the Python API starts for it."""

import json
import sys
import traceback
from pathlib import Path
from typing import Any

from jori.cli import main
from jori.infra.errors import RunError, UserError, describe
from jori.infra.run_process import take_job


def _run(flow: str, source: str | None, output: str, config: str | None, **choices: Any) -> Any:
    from jori.flows.launch import launch
    from jori.flows.unnamed_settings import resolve_settings

    settings = resolve_settings(flow, source, output, Path(config) if config else None, **choices)
    return launch(flow, source, output, settings).model_dump(mode="json")


def _export(**arguments: Any) -> Any:
    from jori.flows.launch import export

    return export(**arguments)


TASKS: dict[str, Any] = {"run": _run, "export": _export}


def app(arguments: list[str], prog_name: str) -> None:
    """Its last line is the result, or the error to raise."""
    job = take_job(int(arguments[0]))
    sys.path += [folder or str(Path.cwd()) for folder in job["path"] if folder not in sys.path]  # for plugins
    try:
        outcome = {"result": TASKS[job["task"]](**job["arguments"])}
    except (UserError, RunError, OSError) as error:
        kind = next(kind for kind in (UserError, RunError, OSError) if isinstance(error, kind))
        outcome = {"error": kind.__name__, "message": describe(error)}
    except Exception:
        outcome = {"error": "RunError", "message": f"The run failed unexpectedly.\n{traceback.format_exc()}"}
    print(f"\n{json.dumps(outcome)}")


if __name__ == "__main__":
    main("jori.cli.api_job:app")
