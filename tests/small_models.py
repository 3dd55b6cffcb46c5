"""The real models that tests run. As a script, this downloads those that are not in the cache."""

import sys

VLM, LM = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
DETECTOR, EMBEDDER = "facebook/detr-resnet-50", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
SIGLIP = "google/siglip-base-patch16-224"


def is_cached(name):
    # The library reads HF_HUB_OFFLINE when it is imported, and conftest.py sets that after importing this module.
    from huggingface_hub import try_to_load_from_cache

    files = ("config.json", "preprocessor_config.json" if name == DETECTOR else "tokenizer.json", "model.safetensors")
    return all(isinstance(try_to_load_from_cache(name, file), str) for file in files)


if __name__ == "__main__":
    from huggingface_hub import snapshot_download

    for name in (VLM, LM, DETECTOR, EMBEDDER, SIGLIP):
        if not is_cached(name):
            try:
                snapshot_download(
                    name, allow_patterns=["*.jinja", "*.json", "*.txt", "spiece.model", "model.safetensors"]
                )
            except Exception as error:
                sys.exit(f"Cannot download {name}: {error}")
