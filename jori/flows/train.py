from functools import partial

from prefect import flow

from jori.flows.skeleton import announce, step
from jori.infra.cluster import cluster
from jori.schemas.manifest import Manifest
from jori.schemas.train import TrainSettings
from jori.tasks.training.job import Job
from jori.tasks.training.mesh import count_ranks
from jori.tasks.training.preparation import begin, prepare_training
from jori.tasks.training.rank import print_step, run_rank
from jori.tasks.training.version import commit_training


@flow(name="train", persist_result=False)
def train(source: str | None, output: str, settings: TrainSettings) -> Manifest:
    """Fine-tune a vision-language model on jori outputs and conversation files."""
    run = prepare_training(source, output, settings)
    step(begin, run)
    if not run.finished:
        step(train_on_cluster, run.job)
    return announce(run.job.output, step(commit_training, run))


def train_on_cluster(job: Job) -> None:
    with cluster(job.settings.workers) as runner:
        from jori.infra.train_launcher import cluster_gpus, run_ranks

        ranks = count_ranks(job.settings, cluster_gpus())
        run_ranks(partial(run_rank, job), ranks, runner.workers, partial(print_step, job))
