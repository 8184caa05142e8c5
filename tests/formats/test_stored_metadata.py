"""The serialized names of stored records are a file format, and must never change."""

import json

import msgspec
import numpy as np
import pytest

import tensorlog_nb as tl
from tensorlog_nb.arrays.spec import Schema, TensorSpec
from tensorlog_nb.core.metadata import AdvisedOutput, GrowthLimitRecord, LinkRecord, ModuleDetails
from tensorlog_nb.formats.manifest import Manifest, ManifestEntry, read_manifest
from tensorlog_nb.formats.stored_metadata import StoredMetadata
from tensorlog_nb.storage.failures import MalformedDataError

INFO = tl.FeatureInfo(original_type="bfloat16", axes=("batch", None), scale=0.5, offset=3)
INFO_JSON = {"original_type": "bfloat16", "axes": ["batch", None], "scale": 0.5, "offset": 3}
MODULE = tl.Module(
    name="a\ud800.c",
    scoring=tl.Scoring(measure="size", better="lower", final=True, marker=0),
    command=("clang", "a.c"),
    working_directory="/build",
    compiler="clang 22",
    policy="never",
    whole=True,
    details=ModuleDetails(
        recorder="writer",
        interval=100,
        rank=1,
        world_size=2,
        parameters=("fc.weight",),
        buffers=("bn.running_var",),
        advisor="inline",
        with_default=False,
        is_growth_limited=False,
        score_name="size",
        output_digest="0a",
        advised_output=AdvisedOutput(digest="0b", cost={"f": 1.5}),
        link=LinkRecord(("cc", "a.o"), "/build", "linked size", 90, 2, "cd"),
        overrides=(1, 4),
        policy_outputs=("logits",),
        growth_limit=GrowthLimitRecord(
            decision_count=4,
            refused_count=2,
            sites=(("a.c", 7, "f", 2),),
        ),
        functions_digest="0c",
        part_link="start",
        table_row_count=3,
    ),
    roles={"action": "x"},
    features={"x": INFO},
)
MODULE_JSON = {
    "name": "a\ud800.c",
    "scoring": {"measure": "size", "better": "lower", "final": True, "marker": 0},
    "command": ["clang", "a.c"],
    "folder": "/build",
    "compiler": "clang 22",
    "policy": "never",
    "whole": True,
    "details": {
        "recorder": "writer",
        "interval": 100,
        "rank": 1,
        "world_size": 2,
        "parameters": ["fc.weight"],
        "buffers": ["bn.running_var"],
        "advisor": "inline",
        "with_default": False,
        "limited": False,
        "score": "size",
        "object": "0a",
        "advised": {"object": "0b", "cost": {"f": 1.5}},
        "growth_limit": {"after": 4, "refused": 2, "sites": [["a.c", 7, "f", 2]]},
        "link": {
            "command": ["cc", "a.o"],
            "folder": "/build",
            "measure": "linked size",
            "cost": 90,
            "modules": 2,
            "objects": "cd",
        },
        "overrides": [1, 4],
        "outputs": ["logits"],
        "functions": "0c",
        "part": "start",
        "table_length": 3,
    },
    "roles": {"action": "x"},
    "features": {"x": INFO_JSON},
}
STORED = StoredMetadata(
    tl.Metadata(
        modules=(MODULE, tl.Module()),
        context_names=["f", "g"],
        roles={"mask": None, "infinite": ("bias*",)},
        results={0: 2**60 + 1, 1: float("inf")},
        features={"y": INFO},
        warnings={"title": "text"},
        steps={0: 5},
        repeats={1: 1},
        median_steps=2,
    ),
    lengths=[1, 2],
    module_starts=(0, 1),
    shards=(1,),
    order=[2, 0, 1],
    problems=(
        tl.Problem(
            path="a.log",
            byte_offset=9,
            context="f",
            cause="why",
            observations_before=1,
            truncated=True,
        ),
    ),
    skipped=(tl.SkippedData(kind="tensor", name="z", reason="why"),),
    schema=Schema((TensorSpec("x", 1, (2, -1), np.dtype("uint8"), True),), None),
    trail="text",
    ids_digest=2**64 - 1,
)
STORED_JSON = {
    "version": 1,
    "modules": [MODULE_JSON, {}],
    "module_starts": [0, 1],
    "shards": [1],
    "roles": {"mask": None, "infinite": ["bias*"]},
    "features": {"y": INFO_JSON},
    "warnings": {"title": "text"},
    "problems": [["a.log", 9, "f", "why", 1, True]],
    "skipped": [["tensor", "z", "why"]],
    "context_names": ["f", "g"],
    "results": {"0": 2**60 + 1, "1": "inf"},
    "steps": {"0": 5},
    "repeats": {"1": 1},
    "median_steps": 2,
    "order": [2, 0, 1],
    "schema": [[["x", 1, [2, -1], "uint8", True]], None],
    "trail": "text",
    "lengths": [1, 2],
    "ids_digest": 2**64 - 1,
}


def test_metadata_is_written_and_read_with_its_serialized_names():
    assert json.loads(STORED.to_text()) == STORED_JSON
    parsed_metadata = StoredMetadata.from_json(json.dumps(STORED_JSON))
    assert parsed_metadata == STORED


def test_every_module_field_has_a_pinned_name():
    assert [field.encode_name for field in msgspec.structs.fields(tl.Module)] == list(MODULE_JSON)


@pytest.mark.parametrize(
    "change",
    [
        {"version": "1"},
        {"lengths": [1, -2]},
        {"lengths": [3]},
        {"module_starts": [1, 0]},
        {"modules": [{}]},
        {"modules": [{"scoring": {"marker": 2**63}}, {}]},
        {"modules": [{"details": {"advised": []}}, {}]},
        {"order": [0, 0, 1]},
        {"results": {"0": "many"}},
        {"results": {"0": ""}},
        {"results": {"-1": 1}},
        {"roles": {"better": "larger"}},
        {"roles": {"action": ["x"]}},
        {"schema": [[["x", 0, [1], "object", False]], None]},
        {"schema": [[["x", 0, [1], "no such dtype", False]], None]},
    ],
    ids=str,
)
def test_invalid_metadata_is_rejected(change):
    with pytest.raises(MalformedDataError, match="metadata is corrupt"):
        StoredMetadata.from_json(json.dumps(STORED_JSON | change))


def test_manifest_is_written_and_read_with_its_serialized_names(tmp_path):
    entry = ManifestEntry(
        module="a.c",
        inputs_digest="0a",
        log_digest="0b",
        feature_count=3,
        failure="why",
        is_current=False,
    )
    manifest = Manifest({"advisor": "inline"}, ["a.c"], {"a.c": entry})
    expected = (
        b'{"version": 2, "settings": {"advisor": "inline"}, "modules": ["a.c"]}\n'
        b'{"module": "a.c", "inputs": "0a", "log": "0b", "features": 3, "failure": "why", '
        b'"is_current": false}\n'
    )
    assert b"".join(manifest.to_lines()) == expected
    (tmp_path / ".capture").write_bytes(expected)
    assert read_manifest(tmp_path) == manifest
