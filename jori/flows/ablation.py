"""Train and score variants of one run side by side."""

from jori.flows.skeleton import committing, step, subflow
from jori.schemas.ablation import AblationSettings
from jori.schemas.manifest import Manifest
from jori.tasks.ablation.plan import START, Variant, evaluation, list_variants, start_evaluation
from jori.tasks.ablation.tokens import with_equal_length, with_equal_tokens
from jori.tasks.ablation.version import Trial, seal_ablation
from jori.tasks.engine.run import Run
from jori.tasks.evaluation.unanswered import settings_under


@committing
def make_version(run: Run[AblationSettings]) -> Manifest:
    settings = run.settings
    variants = step(with_equal_length, run.output, list_variants(run.source.given, settings))
    if settings.equal_tokens:
        variants = step(with_equal_tokens, run.output, variants)
    with settings_under("evaluate"):
        start = subflow(START, "evaluate", None, *start_evaluation(run.output, settings, variants))
        trials = [try_out(run, variant, seed) for seed in settings.all_seeds for variant in variants]
    return step(seal_ablation, run, start, trials)


def try_out(run: Run[AblationSettings], variant: Variant, seed: int) -> Trial:
    name, model = f"{variant.name}, seed {seed}", variant.output(run.output, seed, "train")
    own = variant.settings.model_copy(update={"seed": seed}) if run.settings.seeds else variant.settings
    trained = subflow(name, "train", None, model, own)
    scored = subflow(
        name, "evaluate", None, variant.output(run.output, seed, "evaluate"), evaluation(run.settings, model)
    )
    return Trial(variant.name, trained, scored)
