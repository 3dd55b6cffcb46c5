"""jori's training step on Qwen3-VL-4B's shape with random weights: python -m benchmarks.train_step [--tiny]

It needs one GPU of 80 GB; --tiny checks it on a CPU. Model FLOPs count matmuls and attention once forward and twice
backward, and no recomputation.
"""

import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import transformers

from jori.schemas.train import TrainSettings
from jori.tasks.training.learner import Learner
from jori.tasks.training.mesh import join_mesh
from jori.tasks.training.optimiser import make_optimiser
from jori.tasks.training.packs import Sample, SampleImage
from jori.tasks.training.step import clip_gradients, load, measure, update

TINY = "--tiny" in sys.argv
SIDE = 8 if TINY else 64  # patches along an image
# The tokens and images of each sample in a pack.
PACKS = (
    [[(256, 2)], [(64, 1), (100, 0)]]
    if TINY
    else [[(32_768, 30)], [(65_536, 60)], [(3000 + 313 * n, 3) for n in range(8)]]
)


def config() -> transformers.Qwen3VLConfig:
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    width, inner, depth, heads, shared = (64, 64, 4, 2, 1) if TINY else (2560, 9728, 36, 32, 8)
    text = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": depth, "rope_parameters": rope}
    text |= {"num_attention_heads": heads, "num_key_value_heads": shared, "head_dim": 128, "vocab_size": 151_936}
    seen, depth, heads, stacked = (32, 4, 2, [0, 1, 2]) if TINY else (1024, 24, 16, [5, 11, 17])
    vision = {"hidden_size": seen, "intermediate_size": 4 * seen, "depth": depth, "num_heads": heads, "patch_size": 16}
    vision |= {"out_hidden_size": width, "deepstack_visual_indexes": stacked, "num_position_embeddings": 2304}
    return transformers.Qwen3VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=True)


def sample(image_token: int, length: int, images: int) -> Sample:
    tokens, each = np.random.default_rng(0).integers(0, 150_000, length), SIDE * SIDE // 4
    for start in range(1, images * (each + 2), each + 2):
        tokens[start : start + each] = image_token
    uses = (SampleImage("", each, (SIDE, SIDE)),) * images
    return Sample("", tokens, tokens != image_token, np.tile(np.arange(length), (3, 1)), uses)


def model_flops(model: transformers.PreTrainedModel, length: int, images: int) -> float:
    def matrices(*modules: torch.nn.Module) -> int:
        return sum(weight.numel() for module in modules for weight in module.parameters() if weight.ndim > 1)

    text, vision, tower, patches = (
        model.config.text_config,
        model.config.vision_config,
        model.model.visual,
        images * SIDE**2,
    )
    forward = 2 * matrices(model.model.language_model.layers) * length + 2 * matrices(model.lm_head) * (
        length - patches // 4
    )
    forward += 2 * text.num_hidden_layers * text.num_attention_heads * text.head_dim * length**2
    forward += 2 * matrices(tower.blocks) * patches + 4 * vision.depth * vision.hidden_size * patches * SIDE**2
    return 3 * (forward + 2 * matrices(tower.merger, tower.deepstack_merger_list) * patches // 4)


def main() -> None:
    settings = TrainSettings(precision="bfloat16", compile=True)
    mesh = join_mesh(settings.parallel, 1)
    if not TINY and mesh.device.type != "cuda":
        raise SystemExit("This needs a GPU; --tiny checks it without one.")
    with mesh.device:
        model = transformers.AutoModelForImageTextToText.from_config(config(), dtype=torch.bfloat16)
    learner, pixels = Learner(model, settings, mesh), torch.randn(SIDE * SIDE, 1536)
    optimiser = make_optimiser(learner)
    for shapes in PACKS:
        with ThreadPoolExecutor(1) as threads:
            loaded = load(
                learner, lambda _: pixels, threads, [sample(model.config.image_token_id, *one) for one in shapes]
            )
        times = []
        for _ in range(4):  # the first compiles
            began = time.perf_counter()
            measured = measure(learner, [loaded])
            clip_gradients(learner)
            update(optimiser, 1e-6)
            mesh.total(0)  # waits for the GPU
            times.append(time.perf_counter() - began)
        seconds, flops = statistics.median(times[1:]), sum(model_flops(model, *one) for one in shapes)
        ways = Counter(layer.recompute for layer in (*learner.family.text.layers, *learner.family.blocks))
        peak = torch.cuda.max_memory_allocated() / 2**30 if mesh.device.type == "cuda" else 0
        print(
            f"{len(shapes)} sample(s), {measured.tokens:,} tokens: {measured.tokens / seconds:,.0f} a second, "
            f"{flops / seconds / 1e12:.3g} model TFLOP/s, {peak:.0f} GiB so far, loss "
            f"{measured.loss_sum / measured.weight:.2f}, recomputing {dict(ways)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
