"""What a run settles before it asks anything."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jori.infra.errors import UserError
from jori.infra.models.roles import is_named
from jori.infra.runner import Runner
from jori.schemas.evaluate import EvaluateSettings
from jori.tasks.data.coordinates.profiles import GUI_PROMPTS, PROFILES, profile_prompts
from jori.tasks.data.prompts import Prompts, default_prompts, load_prompts
from jori.tasks.engine.run import Run
from jori.tasks.evaluation.judging import JUDGED
from jori.tasks.evaluation.model import Model, find_model
from jori.tasks.evaluation.overlap import training_data
from jori.tasks.evaluation.pointing import Pointer, choose_pointer
from jori.tasks.evaluation.reading import Suite, read_suite
from jori.tasks.evaluation.sources import list_inputs
from jori.tasks.training.data.datasets import Dataset

PROMPTS = Path(__file__).with_name("prompts")


class Setup(NamedTuple):
    suite: Suite
    model: Model
    pointer: Pointer | None  # only with a GUI benchmark
    prompts: Prompts
    trained_on: list[Dataset]

    @property
    def has_extractor(self) -> bool:
        return "extractor" in self.model.roles

    @property
    def notes(self) -> list[str]:
        """What a reader must know to compare the scores with others."""
        notes = list(self.suite.notes)
        if any(item.kind == "document" for item in self.suite.items):
            notes.append(
                f"MMLongBench-Doc: {self.model.roles['extractor'].name} took a short answer from each reply."
                if self.has_extractor
                else "MMLongBench-Doc: the model was asked for short answers. The official scoring has an LLM extract "
                "them from free replies; models.extractor does that."
            )
        notes += self._notes_on_scoring()
        if pointer := self.pointer:
            how = f"profile {pointer.profile}" if pointer.profile else f"coordinates {pointer.convention.name}"
            notes.append(f"Places on a screen were read by the {how}{', from its jori.json' * pointer.trained}.")
        return notes

    def _notes_on_scoring(self) -> Iterator[str]:
        roles = self.model.roles
        for name, item in {item.benchmark: item for item in self.suite.items}.items():
            if item.layout == "short":
                yield f"{name} was scored as short answers, by the layout short and not by an official scorer."
            elif item.prompt is not None and name != item.layout:
                yield f"{name} was asked and scored by the layout {item.layout}."
            if item.first_pass:
                yield f"{name} is circular: `circular` needs every pass of a question right. `accuracy` is per pass."
            if item.layout == "vlmevalkit" and self.has_extractor:
                yield f"{name}: {roles['extractor'].name} took the option from each reply that named none clearly."
            if item.kind in JUDGED:
                yield f"{name} was rated by {roles['judge'].name}. Scores by different judges do not compare."
        for name, items in itertools.groupby(self.suite.items, lambda item: item.benchmark):
            if known := [bool(item.translation) for item in items if item.language]:
                origins = ["`translations`"] * any(known) + ([] if all(known) else [str(roles["translator"].name)])
                yield f"The instructions of {name} were translated, by {' and '.join(origins)}."


def _other_roles(suite: Suite, settings: EvaluateSettings) -> list[str]:
    """The roles that the benchmarks need besides the model to score."""
    needs = {}
    for item in suite.items:
        if item.kind in JUDGED:
            needs["judge"] = item.benchmark
        if item.language and not item.translation:
            needs["translator"] = item.benchmark
    for role, benchmark in needs.items():
        if not is_named(settings.models, role):
            raise UserError(
                f"{benchmark} needs a {role} model. Add --set models.{role}.name=MODEL, and for a server "
                f"--set models.{role}.url=URL."
            )
    return list(needs)


def set_up(run: Run[EvaluateSettings], runner: Runner, store: str | None) -> Setup:
    settings = run.settings
    suite = read_suite(runner, list_inputs(run.source.given, run.output, settings), settings, store)
    of_gui = default_prompts(GUI_PROMPTS)
    prompts = of_gui | load_prompts(PROMPTS, settings.prompts, profile_prompts(of_gui, *PROFILES))
    model = find_model(settings, _other_roles(suite, settings))
    if suite.losses and model.is_server:
        source = next(iter(suite.losses.values())).given.source
        raise UserError(
            f"{source} is scored by its held-out loss, which a server does not give. Name a checkpoint with "
            "models.default.name, and no url."
        )
    pointer = choose_pointer(model, settings) if any(item.target for item in suite.items) else None
    return Setup(suite, model, pointer, prompts, training_data(model, settings.trained_on, run.output))
