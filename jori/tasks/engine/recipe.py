"""What a curation flow declares. The engine shards, caches, keeps servers full, writes, seals, tunes and reports."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import pyarrow as pa
from pydantic import create_model

from jori.infra.errors import UserError
from jori.infra.hashing import fingerprint
from jori.infra.models.roles import choose_roles, identities
from jori.schemas.lineage import Lineage
from jori.schemas.manifest import Estimate, Manifest, StoredRule
from jori.schemas.models import Role
from jori.schemas.recipe import RecipeSettings, SampleSettings
from jori.tasks.data.prompts import Prompts, load_prompts
from jori.tasks.data.readers.sources import Source
from jori.tasks.engine import publish
from jori.tasks.engine.rules import EXCLUDE_STAGE, Rule, funnel
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import Measured
from jori.tasks.engine.tables import TableSpec, Written
from jori.tasks.engine.usage import estimate_by_rows, usage

if TYPE_CHECKING:
    from jori.tasks.engine.report.page import Report
    from jori.tasks.engine.reread import Span, StoredVersion
    from jori.tasks.engine.tune import Forecast
    from jori.tasks.engine.user_steps import UserStep

SettingsType = TypeVar("SettingsType", bound=RecipeSettings)
_WITHOUT_EFFECT_ON_ROWS = ("report", "forecast", "reread", "marks")
_NOT_PLUGINS = ("jori", "typing", "builtins", "abc")


class Recipe(Generic[SettingsType]):
    """A curation flow.

    Most need only a `name`, their `Settings` and `process`, and perhaps `roles`, `parse` and `rules`. One that works
    across records, as the built-in ones do, declares its `stages` and `tables` and replaces `steps`. An instance holds
    one run's settings, models and prompts, and travels to the workers with their tasks.
    """

    name: ClassVar[str]
    Settings: ClassVar[type[RecipeSettings]] = SampleSettings
    prompt_folder: ClassVar[Path | None] = None
    revisions: Mapping[str, int] = {"signals": 1, "images": 1, "samples": 1, "tables": 1}
    """By step of the cache, and "tables" for the rest. Raise one when its results change, and it is computed again.
    A plugin's recipe is also keyed by its source."""
    process: Callable[..., Any]
    """Turns a `Sample` into a `Result`, or raises `Reject`. Workers call `def process(self, sample)`. A recipe with
    roles has `async def process(self, sample, models)` instead, which runs for many samples at once."""

    def __init__(self, settings: SettingsType) -> None:
        self.settings = settings
        if not self.is_built_in():
            self.revisions = self._revisions_by_source()

    def __init_subclass__(cls) -> None:
        """Gives each role that a plugin's recipe lists its section of `models`."""
        models = type(cls.Settings.model_fields["models"].default)
        roles = inspect.getattr_static(cls, "roles")
        if isinstance(roles, Sequence) and (lacking := [role for role in roles if role not in models.model_fields]):
            models = _extended(cls, "ModelSettings", models, dict.fromkeys(lacking, (Role, Role())))
            cls.Settings = _extended(cls, "Settings", cls.Settings, {"models": (models, models())})

    @property
    def stages(self) -> Mapping[str, str]:
        """The stages of the funnel in order, each with the unit that it counts."""
        return _per_sample().stages_of(self.rules())

    @property
    def excludes_after(self) -> str | None:
        """The stage after which its steps reject the rows that overlap `run.benchmarks`, unless `stages` has `exclude`.

        None is after the last. If its steps do not look for those rows, `seal` takes them out of `kept`.
        """
        return "images" if type(self).steps is Recipe.steps else None

    @property
    def tables(self) -> Mapping[str, TableSpec]:
        """At least `kept`, `rejected` and `signals`."""
        return _per_sample().tables_of(self.rules())

    @property
    def roles(self) -> Sequence[str]:
        """The model roles that it asks under these settings."""
        return ()

    def parse(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Rewrites a record's fields into a layout that jori reads, or raises `Reject`."""
        return fields

    def rules(self) -> list[Rule]:
        """Its thresholds, in the order in which they are applied."""
        return []

    def find(self, source: str, output: str) -> Source:
        """Lists the input."""
        from jori.tasks.data.readers.samples import find_samples

        return find_samples(source, output)

    def check(self, run: Run[SettingsType]) -> None:
        """Refuses a wrong input or server before any engine starts."""
        _per_sample().check_input(self, run)

    @staticmethod
    def warm_up() -> None:
        """Idle workers call this while Prefect starts, to load what they will need."""

    def steps(self, run: Run[SettingsType]) -> Manifest:
        """Makes the version, or finds it finished. Each `run.step` is a task in Prefect."""
        return _per_sample().make_version(self, run)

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

    def reread(self, stored: "StoredVersion", signals: Mapping[str, Any]) -> dict[str, Any]:
        """For `jori view` and the report: what the tables lack of a rejected row, such as `texts` or `messages`.

        It must be masked. `signals` is the row in that table. A `UserError` says why it cannot be had.
        """
        return _per_sample().reread_sample(self, stored, signals) if type(self).steps is Recipe.steps else {}

    def unopened_images(self, stored: "StoredVersion", signals: Mapping[str, Any]) -> list[str | bytes | None]:
        """For `jori view`, where `signals` lists no images of a rejected row: each one's path, its bytes, or None."""
        return []

    def marks(self, stored: "StoredVersion", signals: Mapping[str, Any], signal: str, text: str) -> list["Span"]:
        """The stretches of a row's text, or of one of its answers, that a signal counted."""
        return []

    def signals(self) -> list["UserStep"]:
        """Costly signals, which are computed for the rows of `kept` just as a plugin's are.

        The settings' `declared_signals` lists their names and default bounds.
        """
        return []

    def rewrite(self) -> "UserStep | None":
        """The last step, for the rows that all signals keep. It gives a row's new `messages`, or None to leave them."""
        return None

    def drop_dependents(self, tables: dict[str, pa.Table], rejected: pa.Table) -> dict[str, pa.Table]:
        """Takes one file per table after plugin signals took `rejected` out of `kept`, and mends what names those."""
        return tables

    def earlier_table(self, manifest: Manifest) -> str | None:
        """The table of an OUTPUT in `dedup.against` that its dedup compares rows with. None refuses that OUTPUT."""
        return None

    # What follows is for a recipe to call.

    @property
    def has_later_steps(self) -> bool:
        """Whether signals or a rewrite follow its own steps."""
        settings = self.settings
        return bool(settings.plugins or settings.signals or settings.declared_signals or self.rewrite())

    @property
    def funnel_stages(self) -> Mapping[str, str]:
        """Its `stages`, and `exclude` if there are benchmarks to exclude."""
        if EXCLUDE_STAGE in self.stages or not self.settings.exclude.benchmarks:
            return self.stages
        stages = list(self.stages.items())
        place = list(self.stages).index(self.excludes_after) if self.excludes_after else len(stages) - 1
        return dict([*stages[: place + 1], (EXCLUDE_STAGE, stages[place][1]), *stages[place + 1 :]])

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
        if not (self.is_built_in() or setting.rpartition(".")[2].startswith(("min", "max"))):
            raise UserError(f"The setting of a rule must start with min or max, which {setting} does not.")
        try:
            threshold = attrgetter(setting)(self.settings)
        except AttributeError:
            raise UserError(f"A rule of {self.name} names the setting {setting}, which its Settings lack.") from None
        return Rule(setting, signal, reason, threshold)

    def version_id(self, run: Run[SettingsType], *other_inputs: Any) -> str:
        return publish.version_id(run, self.revisions, self.model_key, *other_inputs)

    def seal(
        self, run: Run[SettingsType], version: str, written: Written, measured: Measured | None = None, **fields: Any
    ) -> Manifest:
        """Writes the version's report and manifest. `fields` are further ones of the manifest."""
        from jori.tasks.engine.report.page import write_report  # workers need no Jinja

        if run.benchmarks and not run.benchmarks.is_searched_for:
            from jori.tasks.engine.kept import exclude_from_kept

            written = exclude_from_kept(run, version, written)
        written.entries += sorted(run.workspace.entries)
        manifest = publish.new_manifest(run, version, funnel(self.funnel_stages, written.reasons), written.tables)
        rules = [StoredRule(**rule._asdict()) for rule in self.rules()]
        manifest = manifest.model_copy(update={"rules": rules, "usage": usage(written.bill, self.models), **fields})
        # The same version serves runs with any plugin signals.
        later = {name for name in self.settings.AFTER_KEPT if name != "plugins" or self.is_built_in()}
        manifest.settings |= type(self.settings)().model_dump(mode="json", include=later)
        manifest.plugin_key = None if self.is_built_in() else fingerprint(self.revisions)
        if manifest.is_trial:
            manifest.estimate = self.estimate(run, manifest, measured)
        source: dict[str, Any] = {"shards": measured.shards, "cut_short": measured.cut_short} if measured else {}
        run.lineage = Lineage(inputs=run.source.stamps, files=written.files, entries=written.entries, **source)
        write_report(run, manifest, self.report(run, manifest))
        return publish.seal(
            run, manifest, revisions=dict(self.revisions), files=written.files, entries=written.entries, **source
        )

    @classmethod
    def is_built_in(cls) -> bool:
        return cls.__module__.startswith("jori.")

    @classmethod
    def source_of(cls, *members: str) -> list[str]:
        """The code that a plugin gave these methods, with all that they use."""
        from jori.tasks.engine.plugin_source import source_of_members

        plugin_classes = [base for base in cls.__mro__ if base.__module__.partition(".")[0] not in _NOT_PLUGINS]
        return source_of_members(plugin_classes, *members)

    def _revisions_by_source(self) -> dict[str, int]:
        members = [name for name in dir(type(self)) if not name.startswith("__") and name != "Settings"]
        whole = self.source_of("__init__", *(name for name in members if name not in _WITHOUT_EFFECT_ON_ROWS))
        revisions = dict(self.revisions)
        sources = dict.fromkeys(revisions, whole)
        if type(self).steps is Recipe.steps:
            revisions = dict(Recipe.revisions) | revisions
            sources["tables"] = whole
            sources |= {"signals": self.source_of("__init__", "parse"), "images": []}
            sources |= {"samples": self.source_of("__init__", "process")}
        return {
            step: int(fingerprint(revision, Recipe.revisions.get(step), sources[step])[:12], 16)
            for step, revision in revisions.items()
        }


def _extended(recipe: type, attribute: str, base: Any, fields: dict[str, Any]) -> Any:
    """A subclass with more fields. It becomes an attribute of the recipe, which is where pickle looks for it."""
    model = create_model(attribute, __base__=base, __module__=recipe.__module__, __doc__=base.__doc__, **fields)
    model.__qualname__ = f"{recipe.__qualname__}.{attribute}"
    setattr(recipe, attribute, model)
    return model


def _per_sample() -> Any:
    """The built-in recipes' workers need not import it."""
    return import_module("jori.tasks.engine.per_sample")
