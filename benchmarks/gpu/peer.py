"""The peer: transformers' Qwen3-VL with Liger's kernels, packing without padding, and gradient checkpointing.

It has bfloat16 weights and torch's fused AdamW. Liger's kernels need a GPU and the package liger-kernel. Without
either, transformers runs unpatched, which is enough for --tiny but is no figure for the comparison.
"""

import inspect
import itertools
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.qwen3_vl import modeling_qwen3_vl

from benchmarks.gpu.results import Findings
from benchmarks.gpu.timing import time_steps
from benchmarks.gpu.workload import FULL, PACKS, TINY, TINY_PACKS, Samples, Shape

_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def patch_with_liger() -> None:
    """Before the model is made. Liger 0.8 accepts `swiglu` for this model but ignores it, so that is patched here."""
    from liger_kernel.transformers import LigerSwiGLUMLP, apply_liger_kernel_to_qwen3_vl

    apply_liger_kernel_to_qwen3_vl(rope=True, rms_norm=True, fused_linear_cross_entropy=True)
    modeling_qwen3_vl.Qwen3VLTextMLP = LigerSwiGLUMLP


def _packed_attention(
    lengths: list[int], bounds: Tensor, module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, None]:
    """From [1, heads, tokens, width] to [1, tokens, heads, width].

    Users pack with flash-attn, which must be built for each machine. torch has the same kernel, so a pack takes that.
    A single sample takes transformers' own SDPA, where torch may choose cuDNN's faster kernel.
    """
    if len(lengths) > 1 and query.is_cuda:
        heads, longest = [tensor[0].transpose(0, 1) for tensor in (query, key, value)], max(lengths)
        return varlen_attn(*heads, bounds, bounds, longest, longest, window_size=(-1, 0), **_GROUPED)[None], None
    samples = zip(*(tensor.split(lengths, 2) for tensor in (query, key, value)), strict=True)
    outputs = [sdpa_attention_forward(module, *heads, None)[0] for heads in samples]
    return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0], None


def packed_inputs(model: Any, shape: Shape, samples: Samples) -> dict[str, Tensor]:
    """Also has the model attend within these samples."""
    pack, lengths = shape.pack(samples), [length for length, _ in samples]
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=model.device)
    transformers.AttentionInterface.register("packed", partial(_packed_attention, lengths, bounds))
    model.config.text_config._attn_implementation = "packed"
    tokens = torch.from_numpy(np.concatenate([sample.tokens for sample in pack]))
    labels = tokens.masked_fill(tokens == shape.image_token, -100)
    labels[bounds[:-1].cpu()] = -100  # no sample predicts the next one
    images = sum(count for _, count in samples)
    inputs = {
        "input_ids": tokens[None],
        "labels": labels[None],
        "position_ids": torch.from_numpy(np.concatenate([sample.positions for sample in pack], 1))[:, None],
        "pixel_values": shape.pixels().to(model.dtype).repeat(images, 1),
        "image_grid_thw": torch.tensor([[1, shape.image_side, shape.image_side]] * images),
    }
    return {name: tensor.to(model.device) for name, tensor in inputs.items()}


def _step(model: Any, optimiser: torch.optim.Optimizer, inputs: dict[str, Tensor]) -> tuple[float, float]:
    optimiser.zero_grad()
    (loss := model(**inputs, use_cache=False).loss).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimiser.step()
    return loss.item(), norm.item()


def peer(tiny: bool) -> Findings:
    shape, packs = (TINY, TINY_PACKS) if tiny else (FULL, PACKS)
    on_gpu = torch.cuda.is_available()
    if on_gpu:  # as jori sets it, or the peer might fail for fragmentation alone
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    if liger := on_gpu and find_spec("liger_kernel") is not None and version("liger_kernel"):
        patch_with_liger()
    model = shape.model("cuda" if on_gpu else "cpu")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    optimiser = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
    for name in ("32K", "32K packed"):
        step = partial(_step, model, optimiser, packed_inputs(model, shape, packs[name]))
        yield f"peer, {name}", time_steps(step, model, shape, packs[name]) | {"liger": liger}
