"""Apart from the rest of the trainer, which cannot be imported without these."""

from importlib.util import find_spec

from jori.infra.errors import UserError
from jori.schemas.train import TrainSettings


def check_installed(settings: TrainSettings, *others: str) -> None:
    needed = ["torch", "transformers", *others, *(["peft"] if settings.lora.rank else [])]
    if missing := [name for name in needed if not find_spec(name)]:
        raise UserError(f"Training needs {' and '.join(missing)}. In jori's checkout, run: pip install '.[all]'")
