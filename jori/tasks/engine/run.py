"""One run of a curation flow: what it reads, where it writes and who does the work."""

import operator
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from jori.infra import storage, versions
from jori.infra.dotted import texts_named
from jori.infra.errors import UserError
from jori.infra.locks import lease, new_scratch, version_lease
from jori.infra.models.hosting import Hosting
from jori.infra.runner import InProcess, Runner
from jori.schemas.base import FlowSettings
from jori.schemas.lineage import Lineage
from jori.schemas.manifest import Work
from jori.schemas.models import ModelFlowSettings, Role
from jori.tasks.data.readers.sources import Source

if TYPE_CHECKING:
    from jori.tasks.engine.exclude import BenchmarkImages
    from jori.tasks.engine.recipe import Recipe

Result = TypeVar("Result")
_READ_BY_TASKS = {"root", "image_root", "predictions", "ko", "en"}


def places_of(source: Source, settings: FlowSettings) -> list[str]:
    """A few of the source's files stand for all."""
    sample = source.parts[:: max(len(source.parts) // 4, 1)]
    named = texts_named(_READ_BY_TASKS, settings.model_dump(mode="json"))
    local = [storage.absolute(path) for path in named if path and "://" not in path]
    return [*(part.files[0].path for part in sample), *local]


_MAY_NAME_AN_OUTPUT = {"source", "benchmarks", "against", "trained_on", "model", "name", "root", "image_root"}
_INSIDE_A_VERSION = re.compile(rf"/versions/[0-9a-f]{{{versions.ID_LENGTH}}}(/.*)?$")


@contextmanager
def leasing_inputs(source: str | None, settings: FlowSettings) -> Iterator[None]:
    """Enter before choosing which of their versions to read."""
    paths = filter(None, [source, *texts_named(_MAY_NAME_AN_OUTPUT, settings.model_dump(mode="json"))])
    with ExitStack() as stack:
        for folder in sorted({_INSIDE_A_VERSION.sub("", path) for path in paths}):
            if output := _as_output(folder):
                stack.enter_context(version_lease(output))
        yield


def _as_output(path: str) -> str | None:
    """Whatever is wrong with a path is reported by the code that reads it."""
    with suppress(UserError, OSError):
        if versions.manifest_if_output(path := storage.absolute(path)):
            return path
    return None


AnySettings = TypeVar("AnySettings", bound=FlowSettings)
Find = Callable[[str, str], Source]  # takes the source and the output


class Step(Protocol):
    def __call__(self, function: Callable[..., Result], /, *arguments: Any) -> Result: ...


@dataclass(frozen=True)
class Workspace:
    """Where a search keeps its files. New cache entries go to `store`: the OUTPUT in a run, and scratch in `tune`."""

    output: str
    scratch: str
    store: str
    entries: set[str] = field(default_factory=set)  # that the searches have used, for the lineage


@dataclass
class Run(Generic[AnySettings]):
    """Lives in the driver; tasks get only the pieces that they need."""

    flow: str
    source: Source
    output: str
    settings: AnySettings
    head: versions.Head | None
    previous: Lineage | None
    runner: Runner
    scratch: str
    warnings: list[str]
    work: Work = field(default_factory=Work)
    hosting: Hosting = field(default_factory=Hosting)
    step: Step = operator.call  # inside a flow, it makes the call a Prefect task
    recipe: "Recipe" = field(init=False)  # only in a curation flow
    benchmarks: "BenchmarkImages | None" = None  # to exclude
    lineage: Lineage | None = None  # of the recipe's own version, for its report, which is written first
    reply_scope: str = ""  # of an evaluation whose replies last only until it finishes

    @cached_property
    def workspace(self) -> Workspace:
        return Workspace(self.output, self.scratch, self.output)

    @property
    def chunk_bytes(self) -> int:
        return round(self.settings.shard_mb * (1 << 20))


def prepare_run(flow: str, source: str, output: str, settings: AnySettings, find: Find) -> Run[AnySettings]:
    """Find the input and the current version, and refuse a run that would lose data. Writes nothing."""
    output = storage.absolute(output)
    found = find(source, output)
    head = versions.head_to_replace(output, flow)
    previous = versions.read_lineage(output, head.manifest.version) if head else None
    # A trial replaces no full version, and is not worth guarding itself.
    trial = getattr(settings, "limit", None) or (head and head.manifest.is_trial)
    if previous and not settings.allow_shrink and not trial:
        lacking = previous.inputs.keys() - found.stamps.keys()
        if 2 * len(lacking) > len(previous.inputs):
            raise UserError(
                f"The source lacks {len(lacking)} of the {len(previous.inputs)} files in the current version of "
                f"{output}, such as {min(lacking)}. Name another --output, or add --set allow_shrink=true."
            )
    scratch = new_scratch(output)
    return Run(
        flow,
        found,
        output,
        _with_times_mended(output, settings),
        head,
        previous,
        InProcess(),
        scratch,
        list(found.warnings),
    )


def prepare_recipe(recipe_class: type["Recipe"], source: str, output: str, settings: Any) -> Run:
    run = prepare_run(recipe_class.name, source, output, settings, recipe_class(settings).find)
    run.recipe = recipe_class(run.settings)
    return run


@contextmanager
def working(run: Run[AnySettings], runner: Runner) -> Iterator[Run[AnySettings]]:
    run.runner = runner
    with lease(run.output, run.scratch) as alive, leasing_inputs(run.source.given, run.settings), run.hosting:
        runner.require([alive, *places_of(run.source, run.settings)])
        if _names_a_model(run.settings):
            _recheck_models(run)
        if hasattr(run, "recipe"):  # anew, since the recheck may have changed the settings
            run.recipe = type(run.recipe)(run.settings)
            _ = run.recipe.model_key  # reads the prompts here, before the recipe travels to the workers
        yield run


def _names_a_model(settings: FlowSettings) -> bool:
    if not isinstance(settings, ModelFlowSettings):
        return False
    return any(isinstance(role, Role) and (role.url or role.name) for _, role in settings.models)


def _with_times_mended(output: str, settings: Any) -> Any:
    if not _names_a_model(settings):
        return settings
    from jori.infra.models.provenance import times_mended

    return settings.model_copy(update={"models": settings.models.mended(times_mended(output))})


def _recheck_models(run: Run) -> None:
    from jori.infra.models.recheck import recheck_models

    # An evaluation takes no earlier run's replies from a server, unless it is told the revision.
    reuses_replies = run.flow != "evaluate" or run.settings.models.default.revision
    used_before = {usage.model for usage in run.head.manifest.usage} if run.head and reuses_replies else set()
    run.work.model_calls += recheck_models(run.output, run.settings, used_before)
    run.settings = _with_times_mended(run.output, run.settings)
