"""`jori demo`: the pipeline of examples/demo.yaml, with the recipes of demo-server.yaml if a model server is named."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jori.cli.results import print_version
from jori.flows.unnamed_settings import resolve_settings
from jori.infra import storage, versions
from jori.infra.errors import UserError
from jori.infra.escaping import printable
from jori.infra.settings import given_settings, read_config
from jori.schemas.base import merged
from jori.schemas.manifest import Manifest
from jori.schemas.pipeline import PipelineSettings

EXAMPLES = (Path(__file__).parents[1] / "examples").resolve()
_SERVER_FLAGS = "--set models.default.url=http://HOST:8000/v1 --set models.default.name=MODEL"
_CHECKING_ROLES = ("verifier", "second")


def demo_settings(output: str, assignments: Sequence[str], keep: bool, reset: bool) -> PipelineSettings:
    given = given_settings(PipelineSettings, None, assignments)
    settings = given_settings(PipelineSettings, EXAMPLES / "demo.yaml", ())
    for benchmark in settings["evaluate"]["benchmarks"]:  # the file names them from the root of a checkout
        benchmark["source"] = str(EXAMPLES.parent / benchmark["source"])
    if server := _named_server(given):
        # Elsewhere a model never checks its own work unasked. Here one server has to be enough to try every recipe.
        roles = {role: server for role in _CHECKING_ROLES if role not in given["models"]}
        settings = merged(settings, {"models": roles, "curate": _server_steps()})
    elif isinstance(given.get("curate"), dict) and (steps := given["curate"].keys() & _server_steps()):
        raise UserError(f"The demo runs the step {min(steps)} only with a model server. Add {_SERVER_FLAGS}")
    chosen = merged(settings, given)
    return resolve_settings("pipeline", str(EXAMPLES), output, settings=chosen, keep=keep, reset=reset)


def _named_server(given: dict[str, Any]) -> Any:
    models = given.get("models")
    return models.get("default") if isinstance(models, dict) else None


def _server_steps() -> dict[str, Any]:
    return read_config(EXAMPLES / "demo-server.yaml")["curate"]


def print_demo(output: str, manifest: Manifest) -> None:
    """Prints the funnel of each curation step, the scores, and the recipes that did not run."""
    folder = storage.absolute(output)
    for part in manifest.parts:
        step_output = storage.resolve(folder, part.output)
        if "kept" in (step := versions.current(step_output)).tables:
            print(printable(f"\nStep {part.name}: {part.flow} on {step.source}"))
            print_version(step_output, step)
    print("\nScores on the held-out test set:")
    print_version(folder, manifest)
    if skipped := [name for name in _server_steps() if name not in {part.name for part in manifest.parts}]:
        print(f"\nThese recipes need a more capable model, and did not run: {', '.join(skipped)}.")
        print("To run them too, name an OpenAI-compatible server with a vision-language model:")
        print(printable(f"  jori demo --output {shlex.quote(output)} {_SERVER_FLAGS}"))
    print()
