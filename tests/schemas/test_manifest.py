"""A table keeps the traits that it declares, and an older manifest gets those of its flow."""

import json

from jori.schemas.manifest import Manifest, TableTraits


def read(flow, **tables):
    blank = {"version": "", "created": "", "source": "", "settings": {}, "stages": [], "work": {}, "report": ""}
    tables = {name: {"rows": 1, "files": []} | fields for name, fields in tables.items()}
    manifest = Manifest.model_validate_json(json.dumps(blank | {"flow": flow, "tables": tables}))
    assert Manifest.model_validate_json(manifest.model_dump_json()) == manifest
    return manifest


def test_a_manifest_without_traits_gets_those_of_its_released_flow():
    tables = read("reasoning", kept={}, preferences={}, problems={}, signals={}).tables
    assert [table.traits.kind for table in tables.values()] == ["conversations", "preferences", "problems", "records"]
    assert all(table.traits.test_only for table in read("benchmark", kept={}, pages={}, signals={}).tables.values())
    assert read("interleaved", rejected={}).tables["rejected"].traits.pii_masked
    assert read("benchmark", kept={}).is_benchmark and not read("pdf", kept={}).is_benchmark


def test_declared_traits_win_over_the_name_of_the_flow():
    assert read("benchmark", kept={"traits": {}}).tables["kept"].traits == TableTraits()
    assert read("captions", kept={"traits": {"kind": "conversations"}}).tables["kept"].traits.kind == "conversations"
    assert read("captions", kept={}).tables["kept"].traits.kind == "records"
