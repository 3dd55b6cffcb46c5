"""Folders of tiny random models for the plain path. Their templates and tokenizers have the quirks of the real ones."""

import functools
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from torch.distributed.tensor import DTensor

from jori.schemas.train import TrainSettings
from jori.tasks.data.conversations.conversation import Conversation, Message
from jori.tasks.training.data.encoder import Encoder
from jori.tasks.training.data.images import ImageInfo
from jori.tasks.training.job import ModelFiles
from jori.tasks.training.mesh import join_mesh
from jori.tasks.training.models import load_weights
from jori.tasks.training.packs import UnreadableImage
from jori.tasks.training.plain import make_learner
from jori.tasks.training.step import clip_gradients, load, measure

PLAIN = ("internvl", "gemma3", "llava_onevision")
_FOLDERS = tempfile.TemporaryDirectory()
_CORPUS = ["user\n\nassistant model USER: ASSISTANT: What is in the image? It is a red square. The page answer.\n\n"]
_TEMPLATES = {
    "internvl": "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{% for part in turn.content %}"
    "{{ '<IMG_CONTEXT>\n' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    # It writes its own first token, trims each text, and refuses a system turn.
    "gemma3": "<s>{% for turn in messages %}{{ raise_exception('No system turn') if turn.role == 'system' else '' }}"
    "<|im_start|>{{ turn.role }}\n{% for part in turn.content %}"
    "{{ '<start_of_image>' if part.type == 'image' else part.text | trim }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    # As in LLaVA-1.5: no first token, the images before the text, and no token after an answer.
    "llava_onevision": "{% for turn in messages %}{{ turn.role | upper }}: "
    "{% for part in turn.content if part.type == 'image' %}<image>\n{% endfor %}"
    "{% for part in turn.content if part.type == 'text' %}{{ part.text }} {% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}",
}
_TOKENS = {
    "internvl": {"start_image": "<img>", "end_image": "</img>", "context_image": "<IMG_CONTEXT>", "video": "<video>"},
    "gemma3": {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"},
    "llava_onevision": {"image": "<image>", "video": "<video>"},
}


def _tokenizer(family):
    """Like SentencePiece's, it puts a space before a text."""
    bpe, special = (
        Tokenizer(models.BPE(unk_token="<unk>")),
        ["<pad>", "<s>", "</s>", "<unk>", "<|im_start|>", "<|im_end|>"],
    )
    bpe.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    bpe.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    alphabet = list(map(chr, range(33, 127)))
    bpe.train_from_iterator(
        _CORPUS, trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    )
    if family != "internvl":
        bpe.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    named = {f"{name}_token": token for name, token in _TOKENS[family].items()}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, pad_token="<pad>", bos_token="<s>", eos_token="</s>", extra_special_tokens=named
    )


@functools.cache
def plain_model(family):
    folder, tokenizer = Path(_FOLDERS.name, family), _tokenizer(family)
    shape = {"intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.2}
    text = shape | {"vocab_size": len(tokenizer), "hidden_size": 16, "num_key_value_heads": 1, "model_type": "qwen2"}
    vision = shape | {"hidden_size": 16, "image_size": 16, "patch_size": 4}
    images, grids = {"size": {"height": 16, "width": 16}}, [[16, 32], [32, 16], [32, 32]]
    if family == "internvl":
        own = {"image_token_id": tokenizer.context_image_token_id, "image_seq_length": 4}
        processor = {"processor_class": "InternVLProcessor", "image_seq_length": 4}
        images |= {"image_processor_type": "GotOcr2ImageProcessor", "max_patches": 3}
    elif family == "gemma3":
        text |= {"model_type": "gemma3_text", "head_dim": 8, "sliding_window": 8}
        text["layer_types"] = ["sliding_attention", "full_attention"]
        vision["vision_use_head"] = False
        own = {"image_token_index": tokenizer.image_token_id, "mm_tokens_per_image": 4}
        processor = {"processor_class": "Gemma3Processor", "image_seq_length": 4}
        images["image_processor_type"] = "Gemma3ImageProcessor"
    else:
        vision["vision_use_head"] = False
        own = {f"{kind}_token_index": tokenizer.convert_tokens_to_ids(f"<{kind}>") for kind in ("image", "video")}
        own["image_grid_pinpoints"] = grids
        processor = {"processor_class": "LlavaOnevisionProcessor", "num_image_tokens": 16}
        images |= {"image_processor_type": "LlavaOnevisionImageProcessor", "image_grid_pinpoints": grids}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision, **own)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        for weight in model.parameters():  # Gemma's projector starts as zeros
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(_TEMPLATES[family])
    (folder / "processor_config.json").write_text(json.dumps(processor))
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    return str(folder)


@functools.cache
def plain_encoder(family):
    return Encoder(ModelFiles(name=plain_model(family)), TrainSettings())


def noise(width, height):
    return Image.fromarray(
        np.random.default_rng([width, height]).integers(256, size=(height, width, 3), dtype=np.uint8)
    )


# A turn is a list of texts and image sizes. The second pack takes fewer batches than the first, and has no image.
BROKEN = (33, 33)
PACKS = [
    [
        [[(40, 20), "\nWhat is it?"], ["It is red. "], ["And ", (20, 20), "this?"], ["A square"]],
        [["What?"], ["The page."]],
        [[(20, 50), "What is in the image?"], ["It is a red square."]],
        [[(50, 22), "What is in the page?"], ["The answer"]],
        [[BROKEN, "What?"], ["No"]],
    ],
    [[["What is red?"], ["A square is."]], [["What is a page?"], ["The image."]]],
]


def sizes_in(turns):
    return [part for turn in turns for part in turn if isinstance(part, tuple)]


def sample_of(encoder, turns):
    messages = [
        Message(("user", "assistant")[number % 2], [part if isinstance(part, str) else None for part in turn])
        for number, turn in enumerate(turns)
    ]
    images = [encoder.vision.use(ImageInfo(f"{width} {height}", width, height)) for width, height in sizes_in(turns)]
    return encoder.conversation("", Conversation(messages, []), images)


def pixels_of(image):
    if (size := tuple(map(int, image.path.split()))) == BROKEN:
        raise UnreadableImage(image.path)
    return torch.from_numpy(np.array(noise(*size)))


PLAIN_CASES = {
    "internvl": ("internvl", {"recompute": "none"}),
    "gemma3": ("gemma3", {"recompute": "full"}),
    "projector": ("llava_onevision", {"freeze": ["vision", "language"]}),
    "adapters": ("llava_onevision", {"lora": {"rank": 2}, "freeze": ["projector"], "recompute": "full"}),
}


def learn_plainly(case, data=1, model=None, **changes):
    """The loss and every gradient."""
    family, own = PLAIN_CASES[case]
    settings = TrainSettings(parallel={"data": data}, optimiser={"max_grad_norm": None}, **own | changes)
    mesh, encoder = join_mesh(settings.parallel, 2), plain_encoder(family)
    model = model or load_weights(ModelFiles(name=plain_model(family)))
    learner = make_learner(model, encoder, settings, mesh).train()
    with ThreadPoolExecutor(1) as threads:
        packs = [[sample_of(encoder, turns) for turns in pack] for pack in PACKS[mesh.data_rank :: data]]
        measured = measure(learner, [load(learner, pixels_of, threads, pack) for pack in packs])
    clip_gradients(learner)
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    whole = {name: one.full_tensor() if isinstance(one, DTensor) else one for name, one in gradients.items()}
    return {"loss": measured.loss_sum / measured.weight, "gradients": whole, "unreadable": measured.unreadable}
