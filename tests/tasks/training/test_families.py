"""Qwen3.5's linear attention and the mixtures of experts, against transformers."""

import random

import pytest
import safetensors.torch
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from jori.infra import versions
from jori.tasks.training import linear_attention
from jori.tasks.training.linear_attention import Operands
from tests.exactness import NEWER_CASES, inputs_of, learn, longer_packs, tiny
from tests.tasks.training import test_methods
from tests.tasks.training.data_inputs import model_folder
from tests.tasks.training.test_checkpoints import trained
from tests.tasks.training.test_exactness import _on_loopback, assert_same  # noqa: F401
from tests.train_runs import conversations, train_here


@pytest.mark.parametrize("case", NEWER_CASES)
def test_a_pack_matches_transformers_sample_by_sample(case):
    family, settings = NEWER_CASES[case]
    model, with_balance, without, total = tiny(family), 0, 0, 0
    routed = {"output_router_logits": True} if family.endswith("moe") else {}
    for sample in (sample for pack in longer_packs(model) for sample in pack if sample.id != "broken"):
        inputs = inputs_of(family, sample)
        weight = int(sample.learned[1:].sum()) ** (1 if settings.get("average") == "token" else 0.5)
        labels = inputs["input_ids"].masked_fill(~torch.from_numpy(sample.learned), -100)
        output = model(**inputs, **routed, labels=labels)
        balance = model.config.text_config.router_aux_loss_coef * output.aux_loss if routed else 0
        with_balance, without = with_balance + weight * output.loss, without + weight * (output.loss - balance).item()
        total += weight
    (with_balance / total).backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    assert_same(learn(case, packs=longer_packs), {"loss": without / total, "gradients": gradients})
    assert all(gradient.norm() > 0 for gradient in gradients.values())


def token_by_token(query, key, value, *, g, beta, use_qk_l2norm_in_kernel, cu_seqlens):
    """With the signature of flash-linear-attention's kernel."""
    samples = zip(*(one.split(cu_seqlens.diff().tolist(), 1) for one in (query, key, value, g, beta)), strict=True)
    outputs = [
        torch_recurrent_gated_delta_rule(*one, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel) for one in samples
    ]
    return torch.cat([output for output, _ in outputs], 1), None


def test_the_delta_rule_in_chunks_is_that_of_each_sample_token_by_token():
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(8):
        lengths = [rng.choice([1, 2, 63, 64, 65, 128, 131]) for _ in range(rng.randint(1, 3))]
        query, key, value = (torch.randn(sum(lengths), heads, 4) for heads in (2, 2, 4))
        # From a state that is all but kept to one that is gone after a token.
        log_decay = -torch.rand(sum(lengths), 4) * torch.tensor([1e-3, 0.1, 1, 50])
        operands = Operands(query, key, value, log_decay, torch.rand(sum(lengths), 4))
        expected = linear_attention._fused(token_by_token, operands, lengths)
        torch.testing.assert_close(linear_attention.delta_rule(operands, lengths), expected)


def test_the_sampler_carries_the_state_of_each_reply(tmp_path):
    test_methods.test_the_sampler_draws_from_the_probabilities_that_training_works_out(tmp_path, "qwen3_5_moe")


def test_adapters_train_the_linear_attention_in_bfloat16():
    gradients = learn("qwen3_5_moe", lora={"rank": 2}, precision="mixed", packs=lambda model: longer_packs(model)[1:])[
        "gradients"
    ]
    assert gradients["model.language_model.layers.0.linear_attn.in_proj_qkv.lora_B.default.weight"].norm() > 0
    assert not any(".experts." in name for name in gradients)


def test_experts_are_saved_in_the_layout_of_their_makers(tmp_path):
    model, output = model_folder("qwen3_vl_moe"), tmp_path / "out"
    assert (
        train_here(conversations(tmp_path / "data", 12), output, model, "steps=1", "optimiser.learning_rate=1e-4") == 0
    )
    (file,) = (output / versions.current(str(output)).training.model).glob("*.safetensors")
    name = "model.language_model.layers.0.mlp.experts.gate_up_proj"
    before, after = safetensors.torch.load_file(f"{model}/model.safetensors")[name], trained(output).get_parameter(name)
    assert 0 < (after - before).abs().max() < 1e-3
    assert torch.equal(safetensors.torch.load_file(file)[name], after.mT)
