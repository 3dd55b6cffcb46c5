"""Refuses weights that a diverged training left as NaN or infinite. It needs the extra `all`."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from jori.infra.errors import UserError


def not_finite(model: str, what: str) -> UserError:
    return UserError(
        f"The model {model} is broken: {what} NaN or infinite. Its training has most likely diverged, so take an "
        "earlier checkpoint, or train again with a lower learning rate."
    )


def check_weights(model: str, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    for name, tensor in tensors:
        if tensor.is_floating_point() and tensor.numel():
            # The extremes carry any NaN, and take no memory. Eight-bit floats have no kernel for them.
            extremes = torch.aminmax(tensor.detach() if tensor.element_size() > 1 else tensor.to(torch.bfloat16))
            if not all(extreme.isfinite() for extreme in extremes):
                raise not_finite(model, f"weights of {name} are")


def stored_tensors(folder: str) -> Iterator[tuple[str, torch.Tensor]]:
    for path in sorted(Path(folder).glob("*.safetensors")):
        try:
            with safe_open(path, "pt") as file:
                yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118  it is no dict
        except SafetensorError as error:
            raise UserError(f"Cannot read the weights in {path}: {error}.") from None
