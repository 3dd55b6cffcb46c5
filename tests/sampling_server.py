"""Stands in for vLLM in GRPO: the same endpoints, on a transformers model that really reloads its weights."""

import base64
import io
import itertools
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import safetensors.torch
import torch
import transformers
from PIL import Image


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length") or 0)) or "null")
        self.server.paths.append(self.path)
        is_chat = self.path == "/v1/chat/completions"
        if self.path == "/collective_rpc" and body["method"] == "reload_weights":
            self.server.reload(body["kwargs"]["weights_path"])
        content = json.dumps(self.server.complete(body)).encode() if is_chat else b""
        if self.path == "/reset_prefix_cache":
            content = json.dumps({"success": next(self.server.resets)}).encode()
        self.send_response(200 if is_chat or self.server.dev_mode else 404)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


class _Server(HTTPServer):
    def __init__(self, folder, dev_mode):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.paths, self.heads, self.dev_mode = f"http://127.0.0.1:{self.server_port}", [], [], dev_mode
        self.resets = itertools.repeat(True)  # whether each succeeds
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder)

    def reload(self, folder):
        for file in Path(folder).glob("*.safetensors"):
            self.model.load_state_dict(safetensors.torch.load_file(file))
        self.heads.append(self.model.lm_head.weight.detach().clone())

    def complete(self, body):
        parts = [part for message in body["messages"] for part in message["content"] if "image_url" in part]
        images = [Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].split(",")[1]))) for part in parts]
        for part in parts:
            part["type"] = "image"
        text = self.processor.apply_chat_template(body["messages"], add_generation_prompt=True)
        inputs = self.processor(text=text, images=images or None, return_tensors="pt", add_special_tokens=False)
        prompt, choices = inputs["input_ids"][0].tolist(), []
        with torch.no_grad():
            logs = self.model(**inputs).logits[0, -1].log_softmax(-1)
        dice = torch.Generator().manual_seed(body["seed"])
        for _ in range(body["n"]):  # one token, and the end
            token = int(torch.multinomial(logs.exp(), 1, generator=dice) if body["temperature"] else logs.argmax())
            content = [{"logprob": float(logs[token])}, {"logprob": -5.0}]
            choices.append({"token_ids": [token, body["stop_token_ids"][0]], "logprobs": {"content": content}})
        return {"prompt_token_ids": prompt, "choices": choices}


@contextmanager
def sampling_server(folder, dev_mode=True):
    with _Server(folder, dev_mode) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
