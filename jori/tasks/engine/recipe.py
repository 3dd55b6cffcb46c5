"""What a curation flow declares. The engine shards, caches, keeps servers full, writes, seals, tunes and reports."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import pyarrow as pa

from jori.infra.models.roles import choose_roles, identities
from jori.schemas.manifest import Estimate, Manifest, StoredRule
from jori.schemas.models import Role
from jori.schemas.recipe import RecipeSettings
from jori.tasks.data.prompts import Prompts, load_prompts
from jori.tasks.data.readers.sources import Source, find_source
from jori.tasks.engine import publish
from jori.tasks.engine.rules import Rule, funnel
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import Measured
from jori.tasks.engine.tables import TableSpec, Written
from jori.tasks.engine.usage import estimate_by_rows, usage

if TYPE_CHECKING:
    from jori.tasks.engine.report.page import Report
    from jori.tasks.engine.tune import Forecast

SettingsType = TypeVar("SettingsType", bound=RecipeSettings)


class Recipe(Generic[SettingsType]):
    """An instance holds one run's settings, models and prompts, and travels to the workers with their tasks."""

    name: ClassVar[str]
    Settings: ClassVar[type[RecipeSettings]]
    prompt_folder: ClassVar[Path | None] = None
    revisions: ClassVar[Mapping[str, int]] = {}
    """By step of the cache, and "tables" for the rest. Raise one when its results change, and it is computed again."""

    def __init__(self, settings: SettingsType) -> None:
        self.settings = settings

    @property
    def stages(self) -> Mapping[str, str]:
        """The stages of the funnel in order, each with the unit that it counts."""
        raise NotImplementedError

    @property
    def tables(self) -> Mapping[str, TableSpec]:
        """At least `kept`, `rejected` and `signals`."""
        raise NotImplementedError

    @property
    def roles(self) -> Sequence[str]:
        """The model roles that it asks under these settings."""
        return ()

    def rules(self) -> list[Rule]:
        """Its thresholds, in the order in which they are applied."""
        return []

    def find(self, source: str, output: str) -> Source:
        """Lists the input."""
        return find_source(source, output)

    def check(self, run: Run[SettingsType]) -> None:
        """Refuses a wrong input or server before any engine starts."""

    @staticmethod
    def warm_up() -> None:
        """Idle workers call this while Prefect starts, to load what they will need."""

    def steps(self, run: Run[SettingsType]) -> Manifest:
        """Makes the version, or finds it finished. Each `run.step` is a task in Prefect."""
        raise NotImplementedError

    def report(self, run: Run[SettingsType], manifest: Manifest) -> "Report":
        """Its sections of the report, from the version's tables. It may add to `run.warnings`."""
        from jori.tasks.engine.report.default import default_report

        return default_report(run, manifest)

    def estimate(self, run: Run[SettingsType], trial: Manifest, measured: Measured | None) -> Estimate | None:
        """What the whole source would cost, from a run with `limit`."""
        return estimate_by_rows(trial, measured.shards) if measured and self.models else None

    def forecast(self, forecast: "Forecast") -> None:
        """For `jori tune`: decides the rows of a version again under these settings, by the code that a run uses."""
        forecast.reapply(self.rules())

    def drop_dependents(self, tables: dict[str, pa.Table], rejected: pa.Table) -> dict[str, pa.Table]:
        """Takes one file per table after plugin signals took `rejected` out of `kept`, and mends what names those."""
        return tables

    # What follows is for a recipe to call.

    @cached_property
    def models(self) -> dict[str, Role]:
        return choose_roles(self.settings.models, self.roles)

    @cached_property
    def prompts(self) -> Prompts:
        """Read once per run, so that a prompt that is edited meanwhile changes nothing."""
        return load_prompts(self.prompt_folder, getattr(self.settings, "prompts", None)) if self.prompt_folder else {}

    @cached_property
    def model_key(self) -> Any:
        """All that its requests and their replies depend on, besides the data and the settings."""
        return identities(self.models), self.settings.models.retry_key if self.models else None, self.prompts

    def rule(self, setting: str, signal: str, reason: str) -> Rule:
        """A rule whose threshold is the setting of that dotted name."""
        return Rule(setting, signal, reason, attrgetter(setting)(self.settings))

    def version_id(self, run: Run[SettingsType], *other_inputs: Any) -> str:
        return publish.version_id(run, self.revisions, self.model_key, *other_inputs)

    def seal(
        self, run: Run[SettingsType], version: str, written: Written, measured: Measured | None = None, **fields: Any
    ) -> Manifest:
        """Writes the version's report and manifest. `fields` are further ones of the manifest."""
        from jori.tasks.engine.report.page import write_report  # workers need no Jinja

        manifest = publish.new_manifest(run, version, funnel(self.stages, written.reasons), written.tables)
        rules = [StoredRule(**rule._asdict()) for rule in self.rules()]
        manifest = manifest.model_copy(update={"rules": rules, "usage": usage(written.bill, self.models), **fields})
        if manifest.is_trial:
            manifest.estimate = self.estimate(run, manifest, measured)
        write_report(run, manifest, self.report(run, manifest))
        source = {"shards": measured.shards, "cut_short": measured.cut_short} if measured else {}
        return publish.seal(
            run, manifest, revisions=dict(self.revisions), files=written.files, entries=written.entries, **source
        )
