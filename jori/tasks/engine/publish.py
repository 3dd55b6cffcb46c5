"""Names a version, seals it with its manifest and lineage, and makes it the current one."""

from datetime import UTC, datetime
from typing import Any

from jori.infra import versions
from jori.infra.hashing import fingerprint
from jori.infra.overrides import settings_fields
from jori.schemas.lineage import Lineage
from jori.schemas.manifest import Manifest, Stage, Table
from jori.tasks.data.readers.formats import reader_revisions
from jori.tasks.engine.rules import PLUGIN_STAGE
from jori.tasks.engine.run import Run
from jori.tasks.engine.shrinking import refuse_unexplained_loss

_ADDED_SETTINGS = ("dedup", "against"), ("dedup", "near_copies"), ("images", "near_copies")


def version_id(run: Run, *other_inputs: Any) -> str:
    """`other_inputs` holds all that the rows depend on besides the source and the settings, the revisions too."""
    left_out = run.settings.OPERATIONAL | dict.fromkeys(getattr(run.settings, "AFTER_KEPT", ()), True)
    settings = run.settings.model_dump(mode="json", exclude=left_out)
    # Where it is unset, a setting that came later leaves the ids of earlier versions as they are.
    for section, name in _ADDED_SETTINGS:
        if isinstance(values := settings.get(section), dict) and values.get(name) in ([], False):
            del values[name]
            settings = {key: value for key, value in settings.items() if key != section or value}
    if settings.get("exclude") == {"benchmarks": []}:
        del settings["exclude"]
    other_inputs += (run.benchmarks.digest,) if run.benchmarks else ()
    other_inputs += tuple(reader_revisions(run.source.parts))
    return fingerprint(run.flow, settings, run.source.root, run.source.stamps, other_inputs)[: versions.ID_LENGTH]


def new_manifest(run: Run, version: str, stages: list[Stage], tables: dict[str, Table]) -> Manifest:
    return Manifest(
        flow=run.flow,
        version=version,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        source=run.source.given,
        **settings_fields(run.settings),
        stages=stages,
        tables=tables,
        work=run.work,
        report=f"versions/{version}/report.html",
        warnings=run.warnings,
    )


def with_signal_bounds(manifest: Manifest) -> Manifest:
    """Lists among its settings the bounds that the plugins gave as defaults."""
    for rule in manifest.rules or ():
        if rule.setting.startswith(f"{PLUGIN_STAGE}."):
            _, name, bound = rule.setting.split(".")
            manifest.settings["signals"].setdefault(name, {})[bound] = rule.threshold
    return manifest


def seal(run: Run, manifest: Manifest, **made_from: Any) -> Manifest:
    versions.seal(run.output, manifest, Lineage(inputs=run.source.stamps, **made_from))
    return manifest


def commit(run: Run, version: Manifest, becomes_current: bool = True) -> Manifest:
    """Returns this run's manifest, which for a version made earlier differs in the work done."""
    manifest = version.model_copy(update={"work": run.work, "warnings": run.warnings, **settings_fields(run.settings)})
    manifest = with_signal_bounds(manifest)
    if not run.head or run.head.manifest.version != manifest.version:
        versions.mark_used(run.output, manifest.version)  # even if it does not become current
    if not becomes_current:
        return manifest
    if run.head and not run.settings.allow_shrink:
        refuse_unexplained_loss(run.output, run.head.manifest, manifest)
    if manifest.is_trial and run.head and not run.head.manifest.is_trial:
        manifest.warnings.append(f"This was a trial with limit, so version {run.head.manifest.version} stays current.")
    else:
        versions.commit(run.output, manifest, run.head)
    return manifest
