"""Apart from the rest of the trainer, which cannot be imported without these."""

from jori.infra.errors import check_torch
from jori.schemas.train import TrainSettings


def check_installed(settings: TrainSettings, *others: str) -> None:
    check_torch("Training", *others, *(["peft"] if settings.lora.rank else []))
