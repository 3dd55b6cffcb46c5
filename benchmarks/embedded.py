"""Times the embedded model through the client, on a photo: python -m benchmarks.embedded [--scale 0.25]

It uses only what the previous release had too, so copy it into an older checkout to compare.
"""

import argparse
import asyncio
import io
import tempfile
import time
from collections import Counter
from contextlib import suppress

import numpy as np
import torch
from PIL import Image

from jori.infra.concurrency import together
from jori.infra.models.client import Client, model_client
from jori.infra.models.hosting import Hosting
from jori.infra.models.requests import Picture, Request
from jori.infra.models.roles import choose_roles
from jori.infra.models.service import BadReply
from jori.infra.runner import InProcess
from jori.schemas.models import Models, Role

QUESTION = "Which colour is the most common?\nA. red\nB. green\nC. blue\nD. grey\n"


def photo(seed: int) -> Picture:
    pixels = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    Image.fromarray(pixels).resize((640, 480), Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG")
    return Picture.of(f"{seed:032x}", file.getvalue())


def jobs(scale: float) -> dict[str, list[Request]]:
    """The second is shaped like `reasoning` on one problem: eight rollouts, and six replies to text alone."""
    tokens, story = round(128 * scale), "Tell a long story about"
    rollout = Request("rollout", [photo(0), f"{QUESTION}Describe the picture in great detail first."], tokens, 0.7)
    letters = [[photo(seed), f"{QUESTION}Answer with the letter."] for seed in range(1, 1 + max(round(4 * scale), 1))]
    return {
        "one-letter answers": [Request("letter", parts, 4) for parts in letters],
        "14 long replies": [
            *(rollout._replace(sample=sample) for sample in range(8)),
            *(Request("text", [f"{story} {number + 2} cats. " * 20], tokens, 0.7) for number in range(6)),
        ],
    }


async def measure(client: Client, name: str, requests: list[Request]) -> None:
    bill: Counter[str] = Counter()

    async def ask(request: Request) -> None:
        with suppress(BadReply):
            await client.ask(bill, "default", request._replace(attempts=1, start_will_do=True), str)

    wall, cpu = time.perf_counter(), time.process_time()
    await together(map(ask, requests))
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    tokens = sum(count for key, count in bill.items() if key.endswith("output_tokens"))
    print(f"{name}: {len(requests)} requests, {tokens} tokens written, {wall:.1f} s, {cpu:.1f} s of CPU", flush=True)


async def main(model: str | None, scale: float, threads: int | None) -> None:
    settings, runner = Models(default=Role(url="embedded", name=model), give_up_after=None), InProcess()
    if threads:  # loading would set its own number
        torch.set_num_threads(threads)
        torch.set_num_threads = lambda _: None
    with tempfile.TemporaryDirectory() as output, Hosting() as hosting:
        async with model_client(output, settings, choose_roles(settings, ["default"]), runner, hosting) as client:
            await client.ask(Counter(), "default", Request("warm-up", ["Hello"], 2, start_will_do=True), str)
            for name, requests in jobs(scale).items():
                await measure(client, name, requests)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="in place of the default one")
    parser.add_argument("--scale", type=float, default=1, help="of the number of photos, and of the replies' length")
    parser.add_argument("--threads", type=int, help="1 makes CPU time comparable on a busy machine")
    asyncio.run(main(**vars(parser.parse_args())))
