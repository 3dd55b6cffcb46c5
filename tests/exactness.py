"""Tiny models and hand-made packs, and their loss and gradients on any mesh: python -m tests.exactness FILE"""

import gc
import importlib
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import torch
import transformers
from torch.distributed.tensor import DTensor

from jori.schemas.train import TrainSettings
from jori.tasks.training.learner import Learner
from jori.tasks.training.mesh import join_mesh
from jori.tasks.training.methods.dpo import prefer
from jori.tasks.training.methods.grpo import Rollout, reinforce
from jori.tasks.training.packs import Sample, SampleImage, UnreadableImage
from jori.tasks.training.step import StepTotals, clip_gradients, load, measure
from tests.plain_models import PLAIN, PLAIN_CASES, learn_plainly, plain_encoder
from tests.tiny_models import NEWER_QWENS, newer_qwen_text

IMAGE, START, END = 90, 91, 92
# Query and key-value heads: some that four ranks divide, fewer shared ones than ranks, and counts that nothing divides.
HEADS = {"qwen3_vl": (4, 2), "qwen2_5_vl": (6, 2), "idefics3": (9, 3)}
CASES = {
    **{family: (family, {}) for family in HEADS},
    "lean": ("qwen3_vl", {"recompute": "lean", "average": "token"}),
    "full": ("qwen2_5_vl", {"recompute": "full", "average": "sample"}),
    "frozen": ("idefics3", {"recompute": "lean", "freeze": ["vision"]}),
    "lora": ("qwen3_vl", {"recompute": "lean", "lora": {"rank": 2}, "freeze": ["projector"]}),
}
METHOD_CASES = {
    "dpo": ("qwen3_vl", {"method": "dpo", "dpo": {"sft_weight": 0.3}}),
    "grpo": ("idefics3", {"method": "grpo", "grpo": {"beta": 0.2, "temperature": 0.8}, "recompute": "lean"}),
    "grpo without a reference": ("qwen2_5_vl", {"method": "grpo", "grpo": {"average": "sample"}}),
}
# These run on one pair of ranks only, with samples that span several chunks of the linear attention.
NEWER_CASES = {
    "qwen3_vl_moe": ("qwen3_vl_moe", {"recompute": "full"}),
    "qwen3_5": ("qwen3_5", {"recompute": "none", "average": "token"}),
    "qwen3_5_moe": ("qwen3_5_moe", {"recompute": "lean"}),
}
SHARED_MEMORY_CASES = ("qwen3_vl", "frozen", "lora", "grpo")


@contextmanager
def tuned_for_cpu(bfloat16=False):
    """Tiny models then take the path of real ones, on a processor with or without bfloat16."""
    with (
        mock.patch("jori.tasks.training.learner._MIN_WEIGHTS_TO_TUNE", 0),
        mock.patch("jori.tasks.training.learner.fully_shard", side_effect=AssertionError("FSDP is used")),
        mock.patch("jori.infra.models.cpu.has_bfloat16", return_value=bfloat16),
    ):
        yield


def tiny(family):
    heads, shared = HEADS.get(family, (4, 2))
    text = {"vocab_size": 100, "hidden_size": 8 * heads, "intermediate_size": 48, "num_hidden_layers": 3}
    text |= {"num_attention_heads": heads, "num_key_value_heads": shared, "initializer_range": 0.2}
    text |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    vision = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 4, "initializer_range": 0.2}
    own = {"image_token_id": IMAGE, "tie_word_embeddings": family == "qwen3_vl"}
    if family == "idefics3":
        text["model_type"] = "llama"
        vision |= {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
        own |= {"scale_factor": 2, "pad_token_id": None}
    else:
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
        vision |= {"depth": 3, "num_heads": 2, "out_hidden_size": 8 * heads}
        own |= {"vision_start_token_id": START, "vision_end_token_id": END, "video_token_id": 93}
    if family.startswith("qwen3"):
        text |= {"head_dim": 8} | newer_qwen_text(family)
        vision |= {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
    elif family == "qwen2_5_vl":
        vision |= {"window_size": 16, "fullatt_block_indexes": [1]}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision, **own)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="sdpa")
    for name, weight in model.named_parameters():
        # As transformers sets it, a state is gone after one token: a leak between samples would not show, and
        # transformers' own two kernels differ by more than the tolerance.
        if name.endswith("dt_bias"):
            weight.data = torch.linspace(-7, -2, len(weight))
    return model


def pixels_of(family, image):
    if "broken" in image.path:
        raise UnreadableImage(image.path)
    shape = (image.tokens // 4, 3, 16, 16) if family == "idefics3" else (4 * image.tokens, 96)
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(image.path.encode())))


def inputs_of(family, sample):
    """As transformers takes it."""
    inputs = {"input_ids": torch.from_numpy(sample.tokens)[None]}
    if sample.images:
        pixels = torch.cat(
            [pixels_of(family, image._replace(path=image.path.replace("broken", ""))) for image in sample.images]
        )
        inputs["pixel_values"] = pixels[None] if family == "idefics3" else pixels
        if family != "idefics3":
            inputs["image_grid_thw"] = torch.tensor([(1, *image.grid) for image in sample.images])
            inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE).int()
    return inputs


def make_sample(model, name, *parts):
    """A part is a number of learned tokens, a negative one of unlearned ones, or an image's grid of patches."""
    family, rng = model.config.model_type, np.random.default_rng(zlib.crc32(name.encode()))
    tokens, learned, images = [], [], []
    for part in parts:
        if isinstance(part, tuple):
            images.append(SampleImage(f"{name} {len(images)}", part[0] * part[1] // 4, part))
            own = [START, *[IMAGE] * images[-1].tokens, END]
        else:
            own = rng.integers(3, IMAGE, abs(part)).tolist()
        tokens, learned = tokens + own, learned + [isinstance(part, int) and part > 0] * len(own)
    sample = Sample(name, np.array(tokens), np.array(learned), np.arange(len(tokens))[None], tuple(images))
    if family == "idefics3":
        return sample
    if not images:
        return sample._replace(positions=sample.positions.repeat(3, 0))
    inputs = {key: value for key, value in inputs_of(family, sample).items() if key != "pixel_values"}
    return sample._replace(positions=model.model.get_rope_index(**inputs)[0][:, 0].numpy())


def make_packs(model):
    return [
        # Samples of 4, 3 and 5 tokens, and no image on any rank.
        [make_sample(model, "a", 4), make_sample(model, "b", 3), make_sample(model, "c", 5)],
        # 47 tokens. The image lies across the first three of four slices, which learn nothing.
        [make_sample(model, "d", -3, (8, 12), -8, 10)],
        # The later ranks have no image, and the broken one is seen by the first alone.
        [
            make_sample(model, "broken", (4, 4), 3),
            make_sample(model, "e", (4, 4), -1, (4, 8), 2),
            make_sample(model, "f", -2, 36),
        ],
        [make_sample(model, "g", 7, (4, 4), 2), make_sample(model, "h", -1, 1)],
    ]


def longer_packs(model):
    """Two slices meet inside "long", and the first pack needs padding."""
    samples = [
        make_sample(model, "one", -1, 1),
        make_sample(model, "long", -60, (4, 8), 80),
        make_sample(model, "i", 65),
    ]
    return [samples, make_packs(model)[2]]


def ten_images(model):
    return [make_sample(model, "ten", *[(4, 8)] * 10, 4)]


def make_pairs(model):
    """The replies of a pair share their images."""
    packs = []
    for number, pack in enumerate(make_packs(model)):
        others = [one._replace(tokens=np.append(one.tokens[:-1], 5 + number)) for one in pack]
        packs.append([one for pair in zip(pack, others, strict=True) for one in pair])
    return packs


def _draws(sample, *shape):
    return np.random.default_rng(sample.tokens).normal(size=shape)


def _gradients(learner, family, load_pack, packs):
    settings = learner.settings
    if settings.method == "sft":
        return measure(learner, list(map(load_pack, packs)))
    if settings.method == "dpo":
        references = [np.array([_draws(one) - 5 * one.learned.sum() for one in pack]) for pack in packs]
        return prefer(learner, list(map(load_pack, packs)), references)[0]
    reference = tiny(family)
    reference.lm_head.weight.data *= 0.7
    reference = Learner(reference, settings, learner.mesh, frozen=True) if settings.grpo.beta else None
    rollouts = [
        Rollout(one, float(_draws(one)) * (one.id != "f"), _draws(one, one.learned.sum()) - 5)
        for pack in packs
        for one in (sample._replace(learned=np.append(False, sample.learned[1:])) for sample in pack)
    ]
    loss, _, tokens = reinforce(learner, reference, load_pack, rollouts, 60)
    return StepTotals(loss, 1, tokens, 0)


def learn(case, data=1, sequence=1, packs=make_packs, **changes):
    """The loss, the gradients' norm, every gradient, and the tokens of what this rank's encoder was given."""
    family, own = (CASES | METHOD_CASES | NEWER_CASES)[case]
    settings = TrainSettings(
        parallel={"data": data, "sequence": sequence}, optimiser={"max_grad_norm": None}, **own | changes
    )
    mesh, model = join_mesh(settings.parallel, 4), tiny(family)
    mine = (make_pairs if case in METHOD_CASES else packs)(model)
    mine = mine[mesh.data_rank :: data]
    learner, encoded = Learner(model, settings, mesh), []
    features = learner.family.features
    learner.family.features = lambda shown: encoded.append([image.path for image, _ in shown]) or features(shown)
    with ThreadPoolExecutor(1) as threads:
        measured = _gradients(learner, family, partial(load, learner, partial(pixels_of, family), threads), mine)
    norm = clip_gradients(learner)
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    whole = {name: one.full_tensor() if isinstance(one, DTensor) else one for name, one in gradients.items()}
    return {
        "loss": measured.loss_sum / measured.weight,
        "norm": norm,
        "gradients": whole,
        "encoded": encoded,
        "counts": measured[2:],
    }


def _run_rank(rank, ranks, file):
    torch.distributed.init_process_group("gloo", f"file://{file}.{ranks}.store", rank=rank, world_size=ranks)
    meshes = [(1, 2)] if ranks == 2 else [(1, 4), (2, 2)]
    results = {(case, *mesh): learn(case, *mesh) for mesh in meshes for case in CASES | METHOD_CASES}
    results["ten"] = learn("qwen3_vl", 1, ranks, lambda model: [ten_images(model)])
    if ranks == 2:
        results |= {case: learn(case, 1, 2, longer_packs) for case in NEWER_CASES}
        results |= {case: learn_plainly(case, 2) for case in PLAIN_CASES}
    with tuned_for_cpu():
        results |= {("shared", case, *meshes[-1]): learn(case, *meshes[-1]) for case in SHARED_MEMORY_CASES}
    torch.save(results, f"{file}.{ranks}.{rank}")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    # The ranks are forked once all is imported, which takes longer than their work.
    for family in (*HEADS, *NEWER_QWENS):
        tiny(family)
    for family in PLAIN:
        plain_encoder(family)
    importlib.import_module("peft")
    gc.freeze()
    for ranks in (2, 4):
        torch.multiprocessing.start_processes(_run_rank, (ranks, sys.argv[1]), ranks, start_method="fork")
