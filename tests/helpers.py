"""Made-up inputs, and the recipe run in process."""

import io
import json
import random
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from jori.flows.catalog import load
from jori.flows.checks import prepare
from jori.infra import storage, versions
from jori.infra.runner import InProcess
from jori.infra.settings import load_settings
from jori.schemas.interleaved import InterleavedSettings
from jori.schemas.manifest import Manifest
from jori.tasks.engine.report.page import write_report
from jori.tasks.engine.run import working
from jori.tasks.engine.tune import tune

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "interleaved"
TEXT_ONLY = "images.min_images=0"

_WHEN = "오늘은 어제는 아침에 저녁에 주말에는 봄에는 가을에는 겨울에도 가끔 요즘은 처음으로 오랜만에".split()
_WHO = "친구와 가족과 동생과 이웃과 동료와 아이와 선배와 손님과 혼자서 다같이".split()
_WHERE = "시장 공원 도서관 부엌 마당 바닷가 골목 학교 박물관 정원 강변 마을 식당 공방 서점".split()
_HOW = "작은 오래된 새로운 따뜻한 조용한 낯선 귀여운 소박한 커다란 예쁜 신기한 익숙한".split()
_WHAT = "그릇을 사진을 나무를 편지를 노래를 과일을 의자를 지도를 음식을 그림을 화분을 가방을 우산을".split()
_DID = "보았습니다 만들었다 찾았어요 골랐습니다 구경했다 준비했어요 정리했습니다 나누었다 소개합니다 살펴봤다".split()
_NAME_SYLLABLES = "강산솔별달빛숲샘꽃풀밤봄눈물흙돌금청백송죽남북"


def sentence(rng):
    when, who, where, how, what, did = map(rng.choice, (_WHEN, _WHO, _WHERE, _HOW, _WHAT, _DID))
    town, shop = ("".join(rng.sample(_NAME_SYLLABLES, 2)) for _ in range(2))
    return f"{when} {who} {town} {where}에서 {how} {shop} {what} {did}."


def article(seed, paragraphs=5):
    """Korean prose that passes every filter, and is unlike that of any other seed."""
    rng = random.Random(seed)
    return "\n\n".join(" ".join(sentence(rng) for _ in range(4)) for _ in range(paragraphs))


def document(id, text, images=(), **fields):
    return {"id": id, "texts": [text, *[None] * len(images)], "images": [None, *images], **fields}


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def photo(width=200, height=150, format="JPEG", seed=0):
    file = io.BytesIO()
    Image.frombytes("RGB", (width, height), random.Random(seed).randbytes(3 * width * height)).save(file, format)
    return file.getvalue()


class Result(NamedTuple):
    manifest: Manifest
    kept: list[dict]
    rejected: list[dict]
    signals: list[dict]

    @property
    def kept_ids(self):
        return sorted(row["id"] for row in self.kept)

    @property
    def reasons(self):
        return {row["id"]: (row["stage"], row["reason"]) for row in self.rejected}


def read_result(output, manifest=None):
    manifest = manifest or versions.current(str(output))
    return Result(manifest, *(read_table(output, name, manifest) for name in ("kept", "rejected", "signals")))


def read_table(output, table, manifest=None):
    manifest = manifest or versions.current(str(output))
    files = [pa.BufferReader(storage.read(f"{output}/{name}")) for name in manifest.tables[table].files]
    return pa.concat_tables(map(pq.read_table, files)).to_pylist()


def column_by_file(output, manifest, column):
    files = [pa.BufferReader(storage.read(f"{output}/{name}")) for name in manifest.tables["signals"].files]
    return [pq.read_table(file, columns=[column])[column].to_pylist() for file in files]


def curate(source, output, *assignments, runner=None):
    from jori.flows.curation import make_version

    run = prepare("interleaved", str(source), str(output), load_settings(InterleavedSettings, None, assignments))
    run.recipe.check(run)
    with working(run, runner or InProcess()):
        return read_result(output, make_version(run))


def forecast(output, manifest, settings):
    return tune(load(manifest.flow, "recipe")(settings), str(output), manifest)


def write_report_again(output, manifest):
    run = prepare(manifest.flow, manifest.source, str(output), load(manifest.flow, "settings")(**manifest.settings))
    run.warnings = manifest.warnings
    write_report(run, manifest, run.recipe.report(run, manifest))
