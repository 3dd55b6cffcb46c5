"""The flow of every recipe, built in or a plugin's."""

from jori.flows.skeleton import committing, step
from jori.schemas.manifest import Manifest
from jori.tasks.engine.run import Run


@committing
def make_version(run: Run) -> Manifest:
    run.step = step
    if run.settings.exclude.benchmarks:
        from jori.tasks.evaluation.benchmark_images import read_benchmarks

        run.benchmarks = step(read_benchmarks, run)
    if not run.recipe.has_later_steps:
        return run.recipe.steps(run)

    from jori.tasks.engine.plugin_signals import apply_signals, plan_signals
    from jori.tasks.engine.plugins import load_plugins, send_to_workers

    send_to_workers(run, load_plugins(run.settings.plugins))
    signals, manifest = plan_signals(run.recipe), run.recipe.steps(run)
    return step(apply_signals, run, signals, manifest) if signals.steps or signals.rewrite else manifest
