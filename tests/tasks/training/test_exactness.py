"""Sequence and data parallelism, packing and recomputing change neither the loss nor any gradient."""

import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from jori.schemas.train import OptimiserSettings
from jori.tasks.training import layers, learner, loss, memory
from jori.tasks.training.mesh import cut
from jori.tasks.training.optimiser import RoundingAdamW, learning_rate
from jori.tasks.training.packs import Sample, SampleImage
from tests.exactness import (
    CASES,
    HEADS,
    IMAGE,
    METHOD_CASES,
    NEWER_CASES,
    SHARED_MEMORY_CASES,
    inputs_of,
    learn,
    longer_packs,
    make_packs,
    ten_images,
    tiny,
)
from tests.plain_models import PLAIN_CASES, learn_plainly


@pytest.fixture(scope="module", autouse=True)
def _on_loopback():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.fixture(scope="module")
def in_processes(tmp_path_factory):
    """Each rank's results, by the number of ranks."""
    file = tmp_path_factory.mktemp("ranks") / "results"
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.exactness", file]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[3], env=environment, timeout=400)
    return {ranks: [torch.load(f"{file}.{ranks}.{rank}") for rank in range(ranks)] for ranks in (2, 4)}


def assert_same(result, expected, tolerance=1e-5):
    assert result["loss"] == pytest.approx(expected["loss"], rel=tolerance)
    assert result["gradients"].keys() == expected["gradients"].keys()
    largest = max(gradient.norm() for gradient in expected["gradients"].values())
    for name, gradient in expected["gradients"].items():
        # A key's bias has no true gradient, only rounding noise.
        size = largest if name.endswith("k_proj.bias") else gradient.norm()
        assert (result["gradients"][name] - gradient).norm() <= tolerance * size, name


@pytest.mark.parametrize("case", [case for case in CASES if case != "lora"])
def test_one_process_matches_transformers_sample_by_sample(case, monkeypatch):
    monkeypatch.setitem(loss._LOGITS_AT_ONCE, "cpu", 700)
    family, settings = CASES[case]
    model, weighted, total = tiny(family), 0, 0
    for sample in (sample for pack in make_packs(model) for sample in pack if sample.id != "broken"):
        inputs, count = inputs_of(family, sample), int(sample.learned[1:].sum())
        weight = {"square": count**0.5, "token": count, "sample": 1}[settings.get("average", "square")]
        labels = inputs["input_ids"].masked_fill(~torch.from_numpy(sample.learned), -100)
        weighted, total = weighted + weight * model(**inputs, labels=labels).loss, total + weight
    (weighted / total).backward()
    frozen = "vision_model" if settings.get("freeze") else "nothing"
    gradients = {name: weight.grad for name, weight in model.named_parameters() if frozen not in name}
    result = learn(case)
    assert_same(result, {"loss": weighted.item() / total, "gradients": gradients})
    assert result["norm"] == pytest.approx(torch.nn.utils.get_total_norm(gradients.values()).item(), rel=1e-5)
    assert all(gradient.norm() > 0 for name, gradient in gradients.items() if not name.endswith("k_proj.bias"))


@pytest.mark.parametrize(("data", "sequence"), [(1, 2), (1, 4), (2, 2)])
@pytest.mark.parametrize("case", CASES | METHOD_CASES)
@pytest.mark.integration
def test_a_mesh_matches_one_process(in_processes, case, data, sequence):
    expected = learn(case)
    for rank in in_processes[data * sequence]:
        result = rank[case, data, sequence]
        assert_same(result, expected)
        assert result["norm"] == pytest.approx(expected["norm"], rel=1e-5) and result["counts"] == expected["counts"]
    assert expected["norm"] > 0 and (case in METHOD_CASES or expected["counts"] == (12 + 47 + 57 + 17, 1))


@pytest.mark.parametrize("case", NEWER_CASES)
@pytest.mark.integration
def test_two_slices_of_a_newer_qwen_match_one_process(in_processes, case):
    expected = learn(case, packs=longer_packs)
    for rank in in_processes[2]:
        assert_same(rank[case], expected)


@pytest.mark.parametrize("case", PLAIN_CASES)
@pytest.mark.integration
def test_two_ranks_on_the_plain_path_match_one_process(in_processes, case):
    expected = learn_plainly(case)
    for rank in in_processes[2]:
        assert_same(rank[case], expected)


@pytest.mark.parametrize(("data", "sequence"), [(1, 2), (2, 2)])
@pytest.mark.parametrize("case", SHARED_MEMORY_CASES)
@pytest.mark.integration
def test_ranks_that_share_memory_match_one_process(in_processes, case, data, sequence):
    expected = learn(case)
    for rank in in_processes[data * sequence]:
        assert_same(rank["shared", case, data, sequence], expected)


@pytest.mark.integration
def test_the_ranks_share_the_images_evenly_and_encode_each_once(in_processes):
    seen = [[int(path.split()[1]) for path in rank["ten"]["encoded"][0]] for rank in in_processes[4]]
    assert seen == [[0, 4, 8], [1, 5, 9], [2, 6], [3, 7]]
    assert_same(in_processes[4][0]["ten"], learn("qwen3_vl", packs=lambda model: [ten_images(model)]))


def test_the_replies_of_a_pair_have_their_images_encoded_once():
    assert learn("dpo")["encoded"] == [["d 0"], ["broken 0", "e 0", "e 1"], ["g 0"]]


def test_lora_trains_adapters_alone():
    gradients = learn("lora")["gradients"]
    assert all("lora_" in name for name in gradients) and len(gradients) == 3 * 7 * 2
    assert all(gradient.norm() > 0 for name, gradient in gradients.items() if "lora_B" in name)


@pytest.mark.parametrize("precision", ["mixed", "bfloat16"])
@pytest.mark.parametrize("family", HEADS)
def test_half_precision_comes_close(family, precision):
    result, exact = learn(family, precision=precision, recompute="lean"), learn(family)
    assert result["loss"] == pytest.approx(exact["loss"], rel=0.02) and result["norm"] == pytest.approx(
        exact["norm"], rel=0.1
    )
    assert {one.dtype for one in result["gradients"].values()} == {
        torch.float32 if precision == "mixed" else torch.bfloat16
    }


def test_slices_put_together_are_the_pack():
    rng = random.Random(0)
    for _ in range(200):
        pack = []
        for number in range(rng.randint(1, 5)):
            sizes = [rng.randint(1, 9) for _ in range(rng.randint(0, 3))]
            tokens = np.array([5, *(token for size in sizes for token in [*[IMAGE] * size, rng.randint(1, 80)]), 7])
            images = tuple(SampleImage(f"{number} {place}", size, (1, size)) for place, size in enumerate(sizes))
            pack.append(Sample(str(number), tokens, tokens != IMAGE, np.arange(len(tokens))[None], images))
        ranks = rng.randint(1, 8)
        parts = [cut(pack, rank, ranks, IMAGE, "sample") for rank in range(ranks)]
        pairs = [(one.tokens[at], one.labels[at]) for one in parts for at in np.flatnonzero(one.weights)]
        assert pairs == [
            (a, b) for sample in pack for a, b in zip(sample.tokens, sample.tokens[1:], strict=False) if b != IMAGE
        ]
        assert sum(part.weights.sum() for part in parts) == pytest.approx(len(pack))
        encoded = [[(image.path, place) for _, image in part.images for place in range(image.tokens)] for part in parts]
        loads, streams, placed = list(map(len, encoded)), list(map(iter, encoded)), []
        if parts[0].splits_images:
            assert all(features == encoded[0] for features in encoded)
        else:
            assert {part.most_image_tokens for part in parts} == {max(loads)} and max(loads) * ranks <= 1.4 * sum(loads)
        for rank, part in enumerate(parts):
            counts = [part.sent[rank], *[0] * (ranks - 1)] if part.splits_images else part.received
            assert part.splits_images or counts == [other.sent[rank] for other in parts]
            arrived = [next(stream) for stream, count in zip(streams, counts, strict=True) for _ in range(count)]
            placed += [feature for _, feature in sorted(zip(part.slots, arrived, strict=True))]
            assert sorted(part.slots) == np.flatnonzero(part.tokens == IMAGE).tolist()
        assert placed == [(one.path, place) for sample in pack for one in sample.images for place in range(one.tokens)]


def test_updates_far_below_a_bfloat16_step_add_up_as_in_float32():
    torch.manual_seed(0)
    half, exact = torch.nn.Parameter(torch.ones(20_000).bfloat16()), torch.nn.Parameter(torch.ones(20_000))
    rounding = RoundingAdamW([{"params": [half], "lr": 1e-4, "weight_decay": 0.1}], (0.9, 0.999), compiling=False)
    plain = torch.optim.AdamW([exact], 1e-4, weight_decay=0.1)
    for _ in range(200):
        exact.grad = torch.randn(20_000) + 1
        half.grad = exact.grad.bfloat16()
        rounding.step(), plain.step()
    assert 1 - half.float().mean().item() == pytest.approx(1 - exact.mean().item(), rel=0.02) and exact.mean() < 0.99


def test_layers_recompute_only_as_much_as_memory_demands():
    stacked = [torch.nn.Identity() for _ in range(4)]
    for budget, ways in [(0, "ffff"), (163, "ffln"), (169, "llln"), (256, "llnn"), (430, "nnnn")]:
        memory.plan_recomputing([memory.Stack(stacked, 10, 13, 100)], budget, 0, "auto")
        assert "".join(layer.recompute[0] for layer in stacked) == ways


def test_the_rate_warms_up_and_falls_to_its_floor():
    rates = [learning_rate(OptimiserSettings(warmup_share=0.2), 1, step, 10) for step in range(1, 11)]
    assert rates[:3] == [0.5, 1, 1] and rates[2:] == sorted(rates[2:], reverse=True) and rates[-1] == pytest.approx(0.1)


@pytest.mark.parametrize(("recompute", "kept"), [("none", True), ("lean", False), ("full", False)])
def test_recomputing_lets_queries_go_before_the_backward_pass(monkeypatch, recompute, kept):
    queries, alive, attend, head_loss = [], [], layers.attend, learner.head_loss

    def attending(lengths, causal, query, *others):
        queries.append(StorageWeakRef(query.untyped_storage()))
        return attend(lengths, causal, query, *others)

    monkeypatch.setattr(layers, "attend", attending)
    monkeypatch.setattr(
        learner, "head_loss", lambda *given: alive.extend(not one.expired() for one in queries) or head_loss(*given)
    )
    learn("qwen3_vl", packs=lambda model: [ten_images(model)], recompute=recompute)
    assert alive == [kept] * 6


def test_a_last_pack_with_nothing_to_train_leaves_the_gradients_whole():
    own = {"freeze": ["language"], "packs": lambda model: make_packs(model)[::-1]}
    assert learn("qwen3_vl", precision="mixed", **own)["norm"] == pytest.approx(
        learn("qwen3_vl", **own)["norm"], rel=0.1
    )
