"""The trainer's CUDA branch, on a fake GPU: devices, dtypes, kernels, collectives and the memory estimate."""

import copy

import pytest
import torch

from benchmarks.gpu.trace import CASES, TOLERANCE, Case, trace, trace_group
from benchmarks.gpu.workload import FULL, PACKS, TINY
from tests import exactness
from tests.fake_gpu import collectives_fit, fake_gpu
from tests.tasks.training.test_method_runs import source, stop_at  # noqa: F401
from tests.tiny_models import tiny_model
from tests.train_runs import train_here


def test_the_fake_gpu_refuses_what_a_card_would_and_counts_its_memory():
    with fake_gpu(total_bytes=1 << 30) as gpu:
        weight = torch.ones(1024, 256, device="cuda", requires_grad=True)
        (weight * 2).sum().backward()
        assert weight.grad.is_cuda and gpu.allocated == 2 << 20 < gpu.peak
        assert torch.arange(4, device="cuda").flip(0)[1:].tolist() == [2, 1, 0]
        with pytest.raises(RuntimeError, match="both the GPU and the CPU"):
            weight + torch.ones(256)
        with pytest.raises(RuntimeError, match="dtypes"):
            weight.T @ weight.bfloat16()
        with pytest.raises(torch.OutOfMemoryError):
            weight.repeat(1024, 1)
    assert not torch.ones(1, device="meta").is_cuda and not torch.distributed.is_initialized()


def test_the_peak_of_8_cards_at_32k_is_near_the_estimate_and_within_the_card():
    """With a third of the layers, on cards so small that all cannot keep their activations."""
    shape, card = FULL._replace(layers=12, vision_layers=8), 40 << 30
    traced = trace(shape, Case(8, 1, PACKS["32K"]), total_bytes=card)
    assert abs(traced.error) < TOLERANCE and 0.7 * card < traced.peak_bytes < 0.92 * card
    assert traced.precision == "mixed" and set(traced.recomputing) == {"lean", "none"}
    # Each of two packs passes each layer once: lean layers do not repeat their attention.
    assert traced.kernels["_scaled_dot_product_cudnn_attention"] == 2 * (12 + 8)
    reduced = [collective for collective in traced.collectives if "reduce_scatter" in collective.name]
    assert len(reduced) == 2 * (12 + 8 + 1) and {dtype for call in reduced for _, dtype in call.tensors} == {
        torch.float32
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_whole_model_is_near_the_estimate(name):
    traced, ranks_agree = trace_group(FULL, CASES[name])
    assert abs(traced.error) < TOLERANCE and ranks_agree


def test_ranks_make_the_same_collectives_whatever_their_images():
    packed = [(90, 1), (41, 0)]  # one rank of the sequence group encodes the image, and the others a blank
    shape = TINY._replace(layers=1, vision_layers=1)
    traced, ranks_agree = trace_group(shape, Case(8, 4, packed, {"recompute": "lean"}))
    assert ranks_agree and traced.kernels["_varlen_attn"] == 2
    with_images, without = trace(shape, Case(2, 1, packed)), trace(shape, Case(2, 1, [(50, 0)]), rank=1)
    assert collectives_fit(with_images.collectives, without.collectives, 1)
    assert not collectives_fit(with_images.collectives, traced.collectives, 1)


@pytest.mark.parametrize("case", ["full", "frozen", "lora", "grpo", "qwen3_5_moe"])
def test_each_family_takes_a_step_with_fused_attention(case, monkeypatch):
    model = exactness.tiny((exactness.CASES | exactness.METHOD_CASES | exactness.NEWER_CASES)[case][0])
    monkeypatch.setattr(exactness, "tiny", lambda _: copy.deepcopy(model))
    with fake_gpu(cards=4) as gpu:
        gradients = exactness.learn(case, 2, 2, compile=False)["gradients"].values()
        assert all(gradient.is_cuda and gradient.dtype == torch.float32 for gradient in gradients)
    assert gpu.kernels["_varlen_attn_backward"] and not gpu.kernels["_safe_softmax"]


def test_a_run_of_every_method_stops_resumes_and_saves_its_model(tmp_path, source, monkeypatch):  # noqa: F811
    stages = "stages=[{method: sft, steps: 1}, {method: dpo, steps: 1}, {method: grpo, steps: 1}]"
    settings = [stages, "compile=false", "precision=bfloat16", "held_out.share=0", "max_length=256"]
    arguments = source, tmp_path / "out", tiny_model(tmp_path / "model", "qwen3_vl"), *settings
    stop_at(monkeypatch, 3)
    with fake_gpu():
        assert train_here(*arguments, "grpo.problems=2", "grpo.max_tokens=3") == 130
    with fake_gpu() as gpu:
        assert train_here(*arguments, "grpo.problems=2", "grpo.max_tokens=3") == 0
    # cuDNN would make a new plan for each token that is sampled.
    assert gpu.kernels["_scaled_dot_product_efficient_attention"]
    assert not gpu.kernels["_scaled_dot_product_cudnn_attention"]
