"""What a run settles before it asks anything."""

from pathlib import Path
from typing import NamedTuple

from jori.infra.errors import UserError
from jori.infra.runner import Runner
from jori.schemas.evaluate import EvaluateSettings
from jori.tasks.data.coordinates.profiles import GUI_PROMPTS, PROFILES, profile_prompts
from jori.tasks.data.prompts import Prompts, default_prompts, load_prompts
from jori.tasks.engine.run import Run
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
        if pointer := self.pointer:
            how = f"profile {pointer.profile}" if pointer.profile else f"coordinates {pointer.convention.name}"
            notes.append(f"Places on a screen were read by the {how}{', from its jori.json' * pointer.trained}.")
        return notes


def set_up(run: Run[EvaluateSettings], runner: Runner, store: str | None) -> Setup:
    settings = run.settings
    suite = read_suite(runner, list_inputs(run.source.given, run.output, settings), settings, store)
    of_gui = default_prompts(GUI_PROMPTS)
    prompts = of_gui | load_prompts(PROMPTS, settings.prompts, profile_prompts(of_gui, *PROFILES))
    model = find_model(settings)
    if suite.losses and model.is_server:
        source = next(iter(suite.losses.values())).given.source
        raise UserError(
            f"{source} is scored by its held-out loss, which a server does not give. Name a checkpoint with "
            "models.default.name, and no url."
        )
    pointer = choose_pointer(model, settings) if any(item.target for item in suite.items) else None
    return Setup(suite, model, pointer, prompts, training_data(model, settings.trained_on, run.output))
