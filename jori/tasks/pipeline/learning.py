"""What a pipeline trains on and scores, once its steps have run."""

from collections.abc import Mapping, Sequence

from jori.infra.errors import UserError
from jori.schemas.benchmarks import Benchmark
from jori.schemas.evaluate import EvaluateSettings
from jori.schemas.pipeline import PipelineSettings
from jori.schemas.train import Ingredient, TrainingStage, TrainSettings
from jori.tasks.engine.run import Run
from jori.tasks.evaluation.sources import output_layouts, scored_table
from jori.tasks.pipeline.comparison import evaluating_base_model, on_held_out_rows
from jori.tasks.pipeline.steps import BASE_EVALUATION, Planned, is_test_set
from jori.tasks.pipeline.subflows import Done, evaluating
from jori.tasks.training.data.encoder import Encoder
from jori.tasks.training.data.fitting import fit_to_data
from jori.tasks.training.data.lanes import held_out_packs
from jori.tasks.training.data.plan import plan_data, trainable_tables
from jori.tasks.training.history import carried_keys, read_notes
from jori.tasks.training.models import resolve_model


def _located(listed: Sequence[Ingredient], outputs: Mapping[str, str]) -> list[Ingredient]:
    return [entry.model_copy(update={"source": outputs.get(entry.source, entry.source)}) for entry in listed]


def check_training_data(output: str, settings: PipelineSettings, steps: Sequence[Planned]) -> None:
    given, declared = settings.train, {step.name: step.tables for step in steps}
    test_sets = {step.name for step in steps if step.is_benchmark}
    for stage in given.stages or [TrainingStage()]:
        method, mixture = stage.method or given.method, stage.mixture or given.mixture
        suiting = [name for name, tables in declared.items() if tables is None or trainable_tables(method, tables)]
        named = [entry.source for entry in mixture if entry.source in declared]
        if (unsuited := [name for name in named if name not in suiting]) or not (mixture or suiting):
            raise UserError(f"{f'The step {unsuited[0]} makes no' if unsuited else 'No step makes'} data for {method}.")
        if not mixture and test_sets.issuperset(suiting):
            raise UserError(
                f"The step {suiting[0]} is scored, so it is not trained on, and no other step makes data for {method}. "
                "Add a step, or score its held-out rows with layout: loss."
            )
        if others := [entry for entry in mixture if entry.source not in declared]:
            alone = stage.model_copy(update={"mixture": others})
            plan_data(None, f"{output}/train", given.model_copy(update={"stages": [alone], "preset": None}))


def training(run: Run[PipelineSettings], curated: Sequence[Done]) -> TrainSettings:
    """A stage without a mixture gets every step that has data for its method and is no test set, in equal shares."""
    given, outputs = run.settings.train, {name: output for name, output, _ in curated}

    def whatever_suits(method: str) -> list[Ingredient]:
        suiting = {
            name: manifest.tables[tables[0]].rows
            for name, _, manifest in curated
            if (tables := trainable_tables(method, manifest.traits))
            and not is_test_set(name, manifest.traits, run.settings)
        }
        if not any(suiting.values()):
            raise UserError(f"No step has kept anything to train on by {method}. See their reports under {run.output}.")
        run.warnings += [f"{name} kept nothing to train on by {method}." for name, rows in suiting.items() if not rows]
        return [Ingredient(source=outputs[name]) for name, rows in suiting.items() if rows]

    mixture = _located(given.mixture, outputs)
    if not mixture and (given.preset or not given.stages):
        mixture = whatever_suits(given.method)
    stages = [
        stage.model_copy(update={"mixture": _located(stage.mixture, outputs)})
        if stage.mixture
        else stage.model_copy(update={"mixture": None if mixture else whatever_suits(stage.method or given.method)})
        for stage in given.stages
    ]
    return given.model_copy(
        update={"mixture": mixture, "stages": stages, "workers": given.workers or run.settings.workers}
    )


def evaluations(run: Run[PipelineSettings], curated: Sequence[Done], trained: Done) -> dict[str, EvaluateSettings]:
    """The settings of each evaluation by its name, with that of the trained model last.

    Without `benchmarks`, they score the benchmark steps, and the loss on what training held out of the others.
    """
    given, outputs = run.settings.evaluate, {name: output for name, output, _ in curated}
    manifests = {name: manifest for name, _, manifest in curated}
    listed = given.benchmarks or [
        Benchmark(source=name, layout=None if manifest.is_benchmark else "loss")
        for name, output, manifest in curated
        if (manifest.is_benchmark and output_layouts(manifest)) or _has_held_out_rows(output, trained)
    ]
    benchmarks = []
    for benchmark in listed:
        if not (made := manifests.get(benchmark.source)):
            benchmarks.append(benchmark)
        elif made.is_benchmark and not made.tables[scored_table(made, "pdf", given.pages.unreviewed)].rows:
            run.warnings.append(f"{benchmark.source} has no reviewed item, so the model is not scored on it.")
        else:
            benchmarks.append(
                benchmark.model_copy(
                    update={"name": benchmark.name or benchmark.source, "source": outputs[benchmark.source]}
                )
            )
    if not benchmarks:
        run.warnings.append("The model was not scored. List evaluate.benchmarks, or raise train.held_out.share.")
        return {}
    changes = {"benchmarks": benchmarks, "workers": given.workers or run.settings.workers}
    # Its files are those of the steps' versions, whose own runs guard against a source that has shrunk.
    scoring = given.model_copy(update=changes | {"allow_shrink": True})
    if not run.settings.evaluate_base_model:
        return {"evaluate": evaluating(scoring, trained[1])}
    scoring = on_held_out_rows(scoring, run.settings.train)
    return {
        BASE_EVALUATION: evaluating_base_model(scoring, run.settings.train),
        "evaluate": evaluating(scoring, trained[1]),
    }


def _has_held_out_rows(output: str, trained: Done) -> bool:
    training = trained[2].training
    if not training or not any(dataset.source == output and dataset.table == "kept" for dataset in training.datasets):
        return False
    alone = {"mixture": [{"source": output}], "stages": [], "preset": None, "method": "sft"}
    settings = TrainSettings.model_validate(trained[2].settings | alone)
    model = resolve_model(settings.model_copy(update={"model": trained[1], "revision": None}))
    encoder = Encoder(model, settings)
    plan = fit_to_data(plan_data(None, trained[1], settings), encoder)
    if "all_rows_known" in (notes := read_notes(model.name)):
        plan.knows_earlier_rows = notes["all_rows_known"]
    else:  # trained by the first release
        plan.split_by = "path"
    return bool(held_out_packs(plan, 0, encoder, carried_keys(model.name)))
