"""The faster ways to compute give the results of the plain ones."""

import random
from functools import partial
from unittest import mock

import pytest
import torch

from jori.infra.models import cpu
from jori.tasks.training import cpu_attention
from jori.tasks.training.attention import attend
from tests.exactness import learn, make_sample, tuned_for_cpu


def distance(result, expected):
    """Between all gradients together, as a share of their norm."""
    ours, theirs = (
        torch.cat([side["gradients"][name].float().flatten() for name in expected["gradients"]])
        for side in (result, expected)
    )
    return float((ours - theirs).norm() / theirs.norm())


def with_gradients(attention, lengths, causal, heads, dtype):
    heads = [tensor.to(dtype).requires_grad_() for tensor in heads]
    output = attention(lengths, causal, *heads)
    of_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return output, *torch.autograd.grad(output, heads, of_output.to(dtype))


@pytest.mark.parametrize("seed", range(20))
def test_attention_in_blocks_equals_the_fused_kernel(seed, monkeypatch):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    for name in ("_QUERIES_PER_BLOCK", "_CAUSAL_QUERIES_PER_BLOCK"):
        monkeypatch.setattr(cpu_attention, name, rng.randint(1, 12))
    lengths, shared = [rng.randint(1, 30) for _ in range(rng.randint(1, 4))], rng.randint(1, 3)
    heads = [torch.randn(sum(lengths), count, 8) for count in (shared * rng.randint(1, 3), shared, shared)]
    results = [
        with_gradients(attention, lengths, seed % 2 == 0, heads, torch.float32)
        for attention in (cpu_attention.attend_in_blocks, attend)
    ]
    torch.testing.assert_close(*results)


def test_attention_in_bfloat16_stays_close_when_the_keys_have_a_large_bias():
    torch.manual_seed(0)
    heads = [(torch.randn(200, 2, 64) + bias).bfloat16() for bias in (0, 40 * torch.randn(64), 0)]
    results = with_gradients(cpu_attention.attend_in_blocks, [200], True, heads, torch.bfloat16)
    for result, expected in zip(results, with_gradients(attend, [200], True, heads, torch.float32), strict=True):
        assert (result - expected).norm() < 0.02 * expected.norm()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="Needs oneDNN")
def test_onednn_never_gets_a_matrix_with_gaps_between_its_rows(monkeypatch):
    """As when the heads that pad a sequence group are cut off. It would take its unoptimised kernel."""
    monkeypatch.setattr(cpu, "_PREFERS_ONEDNN", True)
    left, right = torch.randn(5, 7), torch.randn(7, 10)[:, :9].T
    with mock.patch.object(torch.ops.mkldnn, "_linear_pointwise", wraps=torch.ops.mkldnn._linear_pointwise) as kernel:
        torch.testing.assert_close(cpu.product(left, right), left @ right.T)
    assert kernel.call_args.args[1].is_contiguous()


@pytest.mark.parametrize("case", ["qwen3_vl", "frozen", "lora", "dpo"])
def test_working_copies_give_the_gradients_of_mixed_precision_under_fsdp(case):
    with tuned_for_cpu(bfloat16=True):
        result = learn(case, compile=False)
    assert {gradient.dtype for gradient in result["gradients"].values()} == {torch.float32}
    assert distance(result, learn(case, precision="mixed")) < 1e-6 < distance(result, learn(case))


@pytest.mark.skipif(not cpu.can_compile(), reason="Needs a C++ compiler")
@pytest.mark.parametrize(
    ("case", "backend"),
    [
        ("qwen3_vl", "aot_eager"),  # traces both passes as Inductor does, and generates no code
        pytest.param("qwen3_5", "aot_eager", marks=pytest.mark.slow),
        pytest.param("idefics3", "inductor", marks=pytest.mark.slow),
    ],
)
def test_a_long_run_compiles_its_layers_and_gets_the_eager_gradients(case, backend, monkeypatch):
    def run(grid=(8, 12), **settings):
        return learn(case, packs=lambda model: [[make_sample(model, "a", -3, grid, -8, 10)]], **settings)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    torch._dynamo.reset()
    counts = torch._dynamo.utils.counters["stats"]
    counts.clear()
    with tuned_for_cpu(bfloat16=True):
        eager = run(steps=1)
        assert not counts["unique_graphs"]
        compiled, graphs = run(steps=1000, recompute="lean"), counts["unique_graphs"]
        run((4, 20), steps=1000, recompute="lean")
    # There are at least the loss, and two halves of two kinds of layer. Other lengths compile nothing again.
    assert 5 <= graphs == counts["unique_graphs"]
    exact = run()
    assert distance(compiled, exact) < 1.5 * distance(eager, exact) < 0.3
    assert compiled["loss"] == pytest.approx(exact["loss"], rel=0.01)


@pytest.mark.parametrize(("limit", "expected"), [("1000\n", (1000, 600)), ("max\n", (8000, 5000))])
def test_the_memory_of_a_container_ends_at_its_limit(tmp_path, monkeypatch, limit, expected):
    (tmp_path / "memory.max").write_text(limit)
    (tmp_path / "memory.stat").write_text("anon 300\nfile 650\nshmem 100\n")
    monkeypatch.setattr(cpu, "_CGROUP", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: cpu.Memory(8000, 5000))
    assert cpu.memory() == expected
