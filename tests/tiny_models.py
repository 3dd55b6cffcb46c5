"""Folders of tiny random models, each with its config, tokenizer and processor, as the Hub has them."""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

FAMILIES = ("qwen3_vl", "qwen2_5_vl", "idefics3")
NEWER_QWENS = ("qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
_CORPUS = ["user\n\nassistant system User: Assistant: What is in the image? It is a red square. The page answer.\n\n"]
_QWEN_TOKENS = [
    f"<|{name}|>"
    for name in ["endoftext", "im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad"]
]
_SMOL_TOKENS = [
    *("<|endoftext|>", "<|im_start|>", "<end_of_utterance>", "<fake_token_around_image>", "<global-img>", "<image>"),
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
]
_QWEN_TURN = (
    "<|im_start|>{{ message.role }}\n{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif 'text' in part %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TEMPLATES = {
    **dict.fromkeys(("qwen3_vl", *NEWER_QWENS), "{% for message in messages %}" + _QWEN_TURN),
    "qwen2_5_vl": "{% for message in messages %}{% if loop.first and message.role != 'system' %}"
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n{% endif %}" + _QWEN_TURN,
    "idefics3": "<|im_start|>{% for message in messages %}{{ message.role | capitalize }}"
    "{% if message.content is string %}{{ ': ' + message.content }}{% else %}"
    "{{ ':' if message.content[0].type == 'image' else ': ' }}{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<end_of_utterance>\n"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}",
}


def _tokenizer(special):
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    bpe.train_from_iterator(_CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    bpe.add_special_tokens(special)
    bpe.add_tokens(["<think>", "</think>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, pad_token=special[0], eos_token=special[2])


def newer_qwen_text(family):
    """What its text config has beyond Qwen3-VL's. Two ranks do not divide the key heads of the linear attention."""
    text = {}
    if family.startswith("qwen3_5"):
        text |= {"head_dim": 16, "partial_rotary_factor": 0.5, "full_attention_interval": 2}
        text |= {"linear_num_key_heads": 3, "linear_key_head_dim": 8}
        text |= {"linear_num_value_heads": 6, "linear_value_head_dim": 12, "initializer_range": 0.1}
    if family.endswith("moe"):
        text |= {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "router_aux_loss_coef": 0.5}
        text |= {"mlp_only_layers": [1]} if family == "qwen3_vl_moe" else {"shared_expert_intermediate_size": 8}
    return text


def tiny_model(folder, family):
    """Returns the folder's name. An image takes at most 16 tokens in a Qwen, and 5 tiles of 4 in the SmolVLM."""
    is_smol = family == "idefics3"
    tokenizer = _tokenizer(_SMOL_TOKENS if is_smol else _QWEN_TOKENS)
    id_of = tokenizer.convert_tokens_to_ids
    heads, shared = (9, 3) if is_smol else (4, 2)
    text = {"vocab_size": len(tokenizer), "hidden_size": 8 * heads, "intermediate_size": 48, "num_hidden_layers": 2}
    text |= {"num_attention_heads": heads, "num_key_value_heads": shared, "max_position_embeddings": 32_768}
    text |= {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    vision = {"hidden_size": 16, "intermediate_size": 24}
    if is_smol:
        text["model_type"] = "llama"
        vision |= {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
        own = {"image_token_id": id_of("<image>"), "scale_factor": 2, "pad_token_id": tokenizer.pad_token_id}
        processor = {"processor_class": "Idefics3Processor", "image_seq_len": 4}
        images = {"image_processor_type": "Idefics3ImageProcessor", "resample": 1}
        images |= {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    else:
        patch = 14 if family == "qwen2_5_vl" else 16
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [2, 1, 1]}
        vision |= {"depth": 2, "num_heads": 2, "out_hidden_size": 8 * heads, "patch_size": patch}
        own = {f"{name}_token_id": id_of(f"<|{name}|>") for name in ("vision_start", "vision_end")}
        own |= {f"{name}_token_id": id_of(f"<|{name}_pad|>") for name in ("image", "video")}
        processor = {"processor_class": "Qwen2_5_VLProcessor" if family == "qwen2_5_vl" else "Qwen3VLProcessor"}
        images = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": patch}
        images |= {"size": {"shortest_edge": 4 * (2 * patch) ** 2, "longest_edge": 16 * (2 * patch) ** 2}}
    if family.startswith("qwen3"):
        text |= {"head_dim": 8} | newer_qwen_text(family)
        vision |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    elif family == "qwen2_5_vl":
        vision |= {"window_size": 56, "fullatt_block_indexes": [1]}

    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision, **own)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    Path(folder, "chat_template.jinja").write_text(_TEMPLATES[family])
    Path(folder, "processor_config.json").write_text(json.dumps(processor))
    Path(folder, "preprocessor_config.json").write_text(json.dumps(images))
    return str(folder)
