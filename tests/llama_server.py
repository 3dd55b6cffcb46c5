"""A real llama.cpp server on loopback, with a tiny random model, and the chat templates of real models."""

import shutil
import string
import subprocess
from contextlib import suppress
from importlib.metadata import distribution

import gguf
import numpy as np
import pytest
import urllib3

from tests.processes import wait_until
from tests.seaweed import free_ports

CONTEXT = 1024
THINKING_TEMPLATES = ("qwen3", "qwen3_thinking_2507", "qwen3_vl", "qwen3_5_think", "qwen3_5_nothink", "qwen3_6")
_WIDTH = 32


def real_template(name):
    """TRL ships the makers' own templates, by which it recognises a model."""
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")


def write_model(path, seed=0):
    """One layer, and a token per byte. It writes only letters and JSON's marks, and seldom ends by itself."""
    kinds = gguf.TokenType
    tokens = {"<unk>": kinds.UNKNOWN, "<|im_start|>": kinds.CONTROL, "<|im_end|>": kinds.CONTROL}
    tokens |= dict.fromkeys(("<think>", "</think>"), kinds.USER_DEFINED) | {"▁": kinds.NORMAL}
    tokens |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    writer, rng = gguf.GGUFWriter(path, "llama"), np.random.default_rng(seed)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_sampling_top_k(1)  # as some Qwens ship
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)

    def random(rows):
        return rng.normal(0, 0.05, (rows, _WIDTH)).astype(np.float32)

    # The first feature is the same after any token, so the head's first column is a bias.
    embedding, head = random(len(tokens)) * 10, random(len(tokens)) * 2
    likely = {f"<0x{ord(character):02X}>" for character in string.ascii_lowercase + '"}'}
    embedding[:, 0], head[:, 0] = 3, [5 * (token in likely) for token in tokens]
    tensors = {"token_embd": embedding, "output": head}
    tensors |= {f"blk.0.attn_{name}": random(_WIDTH) for name in ("q", "k", "v", "output")}
    tensors |= {f"blk.0.ffn_{name}": random(_WIDTH) for name in ("gate", "up", "down")}
    tensors |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), np.ones(_WIDTH, np.float32))
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class LlamaServer:
    def __init__(self, model, template="qwen3"):
        self.model, self.template, (self.port,) = model, template, free_ports(1)
        self.url = f"http://127.0.0.1:{self.port}/v1"

    def start(self):
        """After `stop`, it comes back on the same port."""
        if not (program := shutil.which("llama-server")):
            pytest.skip("llama-server is not installed")
        command = [program, "--model", self.model, "--alias", "small", "--offline", "--threads", "1", "--parallel", "1"]
        command += ["--host", "127.0.0.1", "--port", str(self.port), "--ctx-size", str(CONTEXT)]
        command += ["--jinja", "--chat-template-file", real_template(self.template)]
        with self.model.with_suffix(".log").open("wb") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        wait_until(self._is_ready)
        return self

    def _is_ready(self):
        assert self._process.poll() is None, self.model.with_suffix(".log").read_text()[-2000:]
        with suppress(urllib3.exceptions.HTTPError):
            return urllib3.request("GET", f"http://127.0.0.1:{self.port}/health", retries=False).status == 200

    def stop(self):
        self._process.kill()
        self._process.wait()

    __enter__ = start

    def __exit__(self, *_):
        self.stop()
