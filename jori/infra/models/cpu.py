"""What a CPU offers a model, and faster matrix products there."""

import os
import shutil
import sysconfig
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor, nn

from jori.infra.memory import keep_freed_memory

# MKL, which torch would use, takes no AVX-512 on AMD's processors, so there oneDNN is twice as fast. With only AVX2,
# MKL is the faster by up to a half.
_PREFERS_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
_VALUES_PER_PIECE = 1 << 20
_CGROUP = Path("/sys/fs/cgroup")


class Memory(NamedTuple):
    total: int
    available: int


def memory() -> Memory:
    """In bytes. A container sees all of its host's memory, and may be killed at a far lower limit."""
    machine = psutil.virtual_memory()
    with suppress(OSError, ValueError):  # no cgroup v2, or a limit of "max"
        limit = int((_CGROUP / "memory.max").read_text())
        use = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))
        taken = int(use["anon"]) + int(use["shmem"])  # cached files give way
        return Memory(min(machine.total, limit), min(machine.available, limit - taken))
    return Memory(machine.total, machine.available)


@cache
def has_bfloat16() -> bool:
    """Without these instructions, bfloat16 is slower than float32."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@cache
def has_amx() -> bool:
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


def can_compile() -> bool:
    """torch.compile builds C++ extensions, and slim images have neither the compiler nor Python's headers."""
    return bool(shutil.which(os.environ.get("CXX", "g++"))) and Path(sysconfig.get_path("include"), "Python.h").exists()


def tune_compiler() -> None:
    from torch._inductor import config

    config.cpp.use_decompose_tanh = True  # or a compiled GELU is no faster than the eager one


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left @ right.T, without autograd."""
    if _PREFERS_ONEDNN and left.is_cpu and left.dtype == torch.float32 and left.numel():
        if not (right.is_contiguous() or right.T.is_contiguous()):
            right = right.contiguous()  # with gaps between its rows, oneDNN takes a kernel that is 800 times slower
        return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    return nn.functional.linear(left, right, bias)


def add_to(total: Tensor, more: Tensor) -> None:
    """On a CPU torch would first convert all of `more` to the type of `total`, so there it goes in pieces."""
    size = _VALUES_PER_PIECE if total.is_cpu else total.numel()
    for piece, addend in zip(total.view(-1).split(size), more.reshape(-1).split(size), strict=True):
        piece += addend


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(hidden if weight.requires_grad else None, weight)
        return product(hidden, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight), wanted, rows = context.saved_tensors, context.needs_input_grad, gradient.flatten(0, -2)
        return (
            product(gradient, weight.T) if wanted[0] else None,
            product(rows.T, hidden.flatten(0, -2).T) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
        )


def _linear(module: nn.Linear, hidden: Tensor) -> Tensor:
    return _Linear.apply(hidden, module.weight, module.bias)


def speed_up(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.forward = partial(_linear, module)  # type: ignore[method-assign]
    keep_freed_memory()
