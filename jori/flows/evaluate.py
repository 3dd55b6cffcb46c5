"""Score a checkpoint, a model name or a server on benchmark files."""

from jori.flows.skeleton import step
from jori.infra import versions
from jori.schemas.evaluate import EvaluateSettings
from jori.schemas.manifest import Manifest
from jori.tasks.engine.publish import commit
from jori.tasks.engine.run import Run
from jori.tasks.evaluation.asking import ask_all
from jori.tasks.evaluation.loss import measure_losses
from jori.tasks.evaluation.model import begin_reply_scope, check_checkpoint, end_reply_scope
from jori.tasks.evaluation.version import evaluation_version, read_benchmarks, score_replies, seal_evaluation


def make_version(run: Run[EvaluateSettings]) -> Manifest:
    setup, items = step(read_benchmarks, run)
    run.reply_scope = reply_scope = begin_reply_scope(run.output, setup.model, run.settings.limit)
    version = evaluation_version(run, setup, items, reply_scope)
    if manifest := versions.finished(run.output, version):
        run.warnings = list(manifest.warnings)  # the overlap is still there
    else:
        step(check_checkpoint, setup.model)
        losses = step(measure_losses, run, setup)
        answers, bill = step(ask_all, run, setup, items, reply_scope)
        replies = step(score_replies, run, setup, items, answers)
        manifest = step(seal_evaluation, run, setup, version, items, replies + losses, bill)
    manifest = step(commit, run, manifest)
    end_reply_scope(run.output, setup.model, run.settings.limit)
    return manifest
