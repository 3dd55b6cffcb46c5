from collections.abc import Sequence

from jori.infra import storage
from jori.infra.runner import Runner
from jori.schemas.manifest import Manifest
from jori.tasks.rules import Rule


def write_report(runner: Runner, output: str, manifest: Manifest, rules: Sequence[Rule]) -> None:
    storage.write(f"{output}/{manifest.report}", b"")
