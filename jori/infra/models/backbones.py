"""DETR's checkpoints name a ResNet of timm's, which needs torchvision. transformers has the same network."""

from typing import Any

import transformers

_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}


def replace_timm_resnet(config: Any) -> dict[str, str] | None:
    """Changes the config where that can be done, and gives the patterns that rename the checkpoint's weights."""
    named: Any = getattr(config, "backbone_config", None)
    is_timm_resnet = named and named.model_type == "timm_backbone" and named.backbone in _DEPTHS
    if not is_timm_resnet or getattr(config, "dilation", False):
        return None
    config.backbone_config = transformers.AutoConfig.for_model(
        "resnet", depths=_DEPTHS[named.backbone], out_indices=named.out_indices
    )
    stem = "model.embedder.embedder"
    names = {r"model\.conv1\.": f"{stem}.convolution.", r"model\.bn1\.": f"{stem}.normalization."}
    within_block = {r"downsample\.0": "shortcut.convolution", r"downsample\.1": "shortcut.normalization"}
    for layer in range(3):
        within_block[f"conv{layer + 1}"] = f"layer.{layer}.convolution"
        within_block[f"bn{layer + 1}"] = f"layer.{layer}.normalization"
    return names | {
        rf"model\.layer{stage + 1}\.(\d+)\.{old}\.": rf"model.encoder.stages.{stage}.layers.\1.{new}."
        for stage in range(4)
        for old, new in within_block.items()
    }
