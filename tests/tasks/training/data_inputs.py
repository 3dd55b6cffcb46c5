"""Hand-made OUTPUTs, images and plans for the tests of the data path."""

import functools
import io
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from jori.infra import storage
from jori.schemas.manifest import Manifest, Table, Work
from jori.schemas.train import TrainSettings
from jori.tasks.training.data.encoder import Encoder
from jori.tasks.training.data.lanes import Packer
from jori.tasks.training.data.plan import plan_data
from jori.tasks.training.job import ModelFiles
from tests.tiny_models import tiny_model

_MODELS = tempfile.TemporaryDirectory()


@functools.cache
def model_folder(family):
    return tiny_model(f"{_MODELS.name}/{family}", family)


@functools.cache
def encoder_of(family="idefics3"):
    return Encoder(ModelFiles(name=model_folder(family)), TrainSettings())


def picture(path, width=40, height=30, **options):
    pixels = np.random.default_rng([width, height]).integers(256, size=(height, width, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG" if str(path).endswith("jpg") else "PNG", **options)
    storage.write(str(path), file.getvalue())
    return str(path)


def chat(id, *texts, images=(), **columns):
    messages = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    return {"id": id, "messages": messages, "images": list(images), **columns}


def document(id, *blocks):
    """An image is a tuple of its path, width and height."""
    images = [block if isinstance(block, tuple) else None for block in blocks]
    return {
        "id": id,
        "texts": [block if isinstance(block, str) else None for block in blocks],
        "images": [image and image[0] for image in images],
        "image_info": [image and {"width": image[1], "height": image[2]} for image in images],
    }


def write_output(folder, flow, kept, files=1, version="0" * 16, limit=None, traits=None, schema=None, **others):
    tables = {}
    for name, rows in {"kept": kept, **others}.items():
        tables[name] = Table(rows=len(rows), files=[], **{"traits": traits} if traits and name == "kept" else {})
        for number in range(min(files, len(rows))):
            pq.write_table(
                pa.Table.from_pylist(rows[number::files], schema if name == "kept" else None),
                file := io.BytesIO(),
                row_group_size=16,
            )
            tables[name].files.append(f"versions/{version}/{name}/{number:05}.parquet")
            storage.write(f"{folder}/{tables[name].files[-1]}", file.getvalue(), durable=False)
    blank = {"created": "", "source": "", "stages": [], "work": Work(), "report": ""}
    manifest = Manifest(flow=flow, version=version, settings={"limit": limit}, tables=tables, **blank)
    for path in (f"{folder}/versions/{version}/manifest.json", f"{folder}/manifest.json"):
        storage.write(path, manifest.model_dump_json().encode(), durable=False)
    return str(folder)


def plan_of(source=None, **settings):
    defaults = {"max_length": 256, "packs_a_step": 1, "held_out": {"share": 0}}
    return plan_data(source and str(source), "/nowhere", TrainSettings.model_validate(defaults | settings))


def packs_of(plan, count, lane=0, stage=0, family="idefics3"):
    reader = Packer(plan, stage, lane, encoder_of(family), None)
    return [reader.next_pack()[0] for _ in range(count)]


def text_of(sample, family="idefics3", learned=False):
    return encoder_of(family).tokenizer.decode(sample.tokens[sample.learned] if learned else sample.tokens)
