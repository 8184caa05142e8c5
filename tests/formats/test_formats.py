"""The Bridge's streams and ml-compiler-opt's traces."""

import io

import numpy as np
import pytest

import tensorlog_nb as tl
from tensorlog_nb import log_reader
from tensorlog_nb.storage import framing

from ..logs import (
    DATA,
    DUMPS,
    encode_line,
    load_without_warnings,
    make_log,
    make_spec,
    save_as_foreign_trace,
)
from ..tools import get_html_text

BYTES, JSON = tl.sample("bridge"), DATA / "json.stream"


def list_values(log):
    return [{name: np.ravel(tensor).tolist() for name, tensor in step.items()} for step in log]


def load_json_stream(*bodies):
    return load_without_warnings(b"".join(framing.frame_message(body.encode()) for body in bodies))


def test_bridge_modes_have_equal_values():
    log = tl.load(BYTES)
    assert list_values(log) == list_values(tl.load(JSON)) and len(log) == 40
    assert log[1]["node_ids"].tolist() == [9007199254740998] and log[0]["edges"].shape == (0,)
    assert "split_cost" not in log[0] and log["split_cost"].count() == 10
    assert "“main”" in get_html_text(log[1]) and "“main”" in get_html_text(log["function"])
    assert len(log.where("missing(split_cost) and len(edges) == 0")) == sum(
        "split_cost" not in step and not step["edges"].size for step in log
    )
    assert log.to_arrow()["edges"].to_pylist() == [step["edges"] for step in list_values(log)]


@pytest.mark.parametrize("path", [BYTES, JSON])
@pytest.mark.parametrize("prefix", [0, 8])
def test_read_stream2_reads_both_modes_and_ends(path, prefix):
    file, messages = io.BytesIO(path.read_bytes()), []
    file.read(prefix)
    for _, _, features, _ in log_reader.read_stream2(file):
        messages.append({value.spec().name: list(value) for value in features})
        file.read(prefix)
    assert messages == list_values(tl.load(path))


def test_json_number_dtypes_are_inferred(monkeypatch):
    monkeypatch.setattr("tensorlog_nb.formats.batches.BATCH_BYTES", 30)
    log = load_json_stream(
        '{"x":3,"s":"nan"}', '{"x":-inf}', '{"x":nan,"u":[1,18446744073709551615]}'
    )
    assert str(log["x"].tolist()) == "[[3.0], [-inf], [nan]]" and bytes(log[0]["s"].array) == b"nan"
    assert log[2]["u"].tolist() == [1, 2**64 - 1]
    assert list_values(load_json_stream('{"x":0.5}', '{"x":9007199254740993}'))[1] == {
        "x_2": [2**53 + 1]
    }


def test_length_equal_to_gzip_magic_is_not_compression():
    header = encode_line(features=[make_spec("x", "uint8", [35_000])])
    body = (header[:-2] + b" " * (0x8B1F - 35_001 - len(header)) + b"}\n") + bytes(35_000) + b"\n"
    assert (
        framing.frame_message(body).startswith(b"\x1f\x8b")
        and len(load_without_warnings(framing.frame_message(body))) == 1
    )


@pytest.mark.parametrize(
    ("path", "name"),
    [(tl.sample("evict-trace"), "evict-scored"), (DATA / "inline-trace", "inline")],
)
def test_trace_values_match_source_log(path, name):
    trace, log = tl.load(path), load_without_warnings(name)
    for feature, expected in log.to_numpy().items():
        assert trace[feature].tobytes() == expected.tobytes()
    assert (
        repr(log).split(" · ")[1] == repr(trace).split(" · ")[1] in ("inliner", "eviction advisor")
    )
    assert log.scores is None or trace.describe()["reward"] == log.describe()["reward"]


def test_keys_name_records_across_shards(tmp_path):
    for number in 0, 2, 10:
        save_as_foreign_trace(
            make_log({"x": [number, -number]}, scores=[0.5, 0.5]), tmp_path / f"t-{number}.tfrecord"
        )
    (tmp_path / "keys").write_text("a.o\r\nb.o\r\nc.o\r\n")
    for source in (
        tmp_path,
        f"{tmp_path}/t-*",
        [tmp_path / f"t-{n}.tfrecord" for n in (0, 2, 10)],
    ):
        log = tl.load(source, keys=tmp_path / "keys")
        assert log.context("c.o")["x"].tolist() == [[10], [-10]] and len(log) == 6
    assert (
        "is better" not in get_html_text(log)
        and log.describe_contexts().scores.tolist() == [0.5] * 3
    )
    with pytest.raises(tl.TensorLogError, match="3 names, but there are 1 records"):
        tl.load(tmp_path / "t-0.tfrecord", keys=tmp_path / "keys")
    assert len(load_without_warnings([tmp_path / "t-0.tfrecord", tmp_path / "keys"]).problems) == 1


@pytest.mark.parametrize("source", [tl.sample("evict-trace"), DUMPS["eager"], "empty-contexts"])
def test_saved_trace_preserves_values(source, tmp_path):
    log = (
        load_without_warnings(source).where("not missing(`Log:0`)")
        if source == DUMPS["eager"]
        else load_without_warnings(source)
    )
    log.save(tmp_path / "x.tfrecord")
    saved_log = tl.load(tmp_path / "x.tfrecord")
    assert str([sorted(s.items()) for s in list_values(saved_log)]) == str(
        [sorted(s.items()) for s in list_values(log)]
    )
    assert saved_log.contexts.lengths.tolist() == log.contexts.lengths.tolist()


@pytest.mark.parametrize(
    "log",
    [
        make_log({"x": [0.1]}),
        make_log({"x": np.uint64([2**63])}),
        load_without_warnings("missing-outcomes"),
        tl.load(BYTES),
    ],
    ids=["double", "uint64", "missing score", "missing feature"],
)
def test_lossy_trace_save_raises(log, tmp_path):
    with pytest.raises(tl.TensorLogError, match="cannot represent this log exactly"):
        log.save(tmp_path / "x.tfrecord")
    assert not list(tmp_path.iterdir())


def test_bytes_lists_and_unpacked_values_round_trip(tmp_path):
    from tensorlog_nb.formats.trace.reader import MESSAGES

    names = MESSAGES.FeatureList(
        steps=[{"bytes_list": {"value": v}} for v in ([b"a.o"], [b"b", b"cd"])]
    )
    unpacked_bytes = b"\x0a\x06\x1a\x04\x08\x05\x08\x06" + b"\x0a\x02\x1a\x00"
    entries = [{"name": b"module_name", "feature_list": names.SerializeToString()}]
    entries += [{"name": b"x", "feature_list": unpacked_bytes}]
    payload = MESSAGES.SequenceExample(feature_lists={"entries": entries}).SerializeToString()
    load_without_warnings(b"".join(framing.frame_record(payload))).save(tmp_path / "x.tfrecord")
    log = tl.load(tmp_path / "x.tfrecord")
    assert [step["x"] for step in list_values(log)] == [[5, 6], []]
    assert "“a.o”" in get_html_text(log[0]) and "“b”, “cd”" in get_html_text(log[1])


def test_trace_keeps_contexts_that_span_chunks(tmp_path):
    lengths = [0, 1, 70_000, 0, 3, 29_996, 0]
    generator = np.random.default_rng(0)
    columns = {"f": generator.random((100_000, 30), np.float32), "i": np.arange(100_000) % 300 - 9}
    make_log(columns, contexts=[("", length) for length in lengths]).save(tmp_path / "x.tfrecord")
    trace = tl.load(tmp_path / "x.tfrecord")
    assert trace.contexts.lengths.tolist() == lengths
    assert all(
        np.array_equal(trace[n].ravel(), list_values.ravel()) for n, list_values in columns.items()
    )


@pytest.mark.parametrize("lengths", [[0, 3, 1], [70, 0, 900]])
def test_vectors_of_varying_length_keep_their_values(lengths):
    vectors = [np.arange(n, dtype=np.int32) + n for n in lengths]
    bodies = (
        encode_line(features=[make_spec("v", "int32", v.shape)]) + v.tobytes() + b"\n"
        for v in vectors
    )
    log = load_without_warnings(b"".join(map(framing.frame_message, bodies)))
    assert [tensor.tolist() for tensor in log["v"]] == [vector.tolist() for vector in vectors]
