"""TensorFlow dumps, compared with the output of TensorFlow's own reader."""

import gzip
import json
import shutil

import numpy as np
import pytest

import tensorlog_nb as tl
from tensorlog_nb.core.view import get_view
from tensorlog_nb.formats.tfdbg.tensors import MESSAGES, decode_output
from tensorlog_nb.storage import framing

from ..logs import DATA, DUMPS
from ..tools import get_html_text

EXPECTED = json.loads((DATA / "tfdbg/expected.json").read_text())


@pytest.mark.parametrize("name", DUMPS)
def test_dump_matches_tensorflow_reader(name):
    log, expected = tl.load(DUMPS[name]), EXPECTED[name]
    assert len(log.context("eager")) == expected["executions"]
    graph_events = [
        event for event in get_view(log).trail.events if log[event.row].context != "eager"
    ]
    assert len(graph_events) == expected["graph_execution_traces"]
    first, finding = expected["first_nan"], log.check().serious[0]
    op = first["op_name"] or first["op_type"]
    assert finding.title.endswith(f"op {op}") and "step 2 " in finding.explanation
    assert "make_tf_dump.py line 34" in finding.explanation
    step = finding.observations[0]
    count = step[f"{op}:0.nans"] if name == "full_health" else np.isnan(step[f"{op}:0"]).sum()
    assert int(count) == first["nan_count"] and (f"{op}:0" in log) == (name != "full_health")


def test_time_interval_selects_events():
    log = tl.load(DUMPS["eager"])
    elapsed_seconds = np.array([step.time - log[0].time for step in log])
    late_count = int(np.count_nonzero(elapsed_seconds >= 0.005))
    assert 0 < late_count < len(log)
    assert [len(log.where(q)) for q in ("[5ms, 2s)", "time in [5ms, inf)", "time >= 5 ms")] == [
        late_count
    ] * 3
    assert list(log.list_features(time="<=0us")) == ["Mul:0"]


def test_full_ring_buffer_warns_and_v1_dump_raises(tmp_path):
    shutil.copytree(DUMPS["eager"], tmp_path / "v2")
    path = next(tmp_path.glob("v2/*.execution"))
    records = [
        b"".join(framing.frame_record(data)) for data, _ in framing.iter_records(path.read_bytes())
    ]
    path.with_suffix(".execution.gz").write_bytes(gzip.compress(b"".join((records * 42)[-1000:])))
    path.unlink()
    log = tl.load(next(tmp_path.glob("v2/*.metadata")))
    assert len(log) == 1000 and "The start may be missing" in get_html_text(log)
    assert [entry.name for entry in log.check().skipped] == ["start of the dump"]
    (tmp_path / "v1/_tfdbg_device_cpu").mkdir(parents=True)
    (tmp_path / "v1/_tfdbg_device_cpu/Mul_0_DebugIdentity_1").write_bytes(b"tensor")
    with pytest.raises(tl.NotALogError, match="v1 dump"):
        tl.load(tmp_path / "v1")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"dtype": 1, "floats": [1.5]}, [1.5, 1.5]),
        ({"dtype": 9}, [0, 0]),
        ({"dtype": 23, "uint64s": [1, 2**64 - 1]}, [1, 2**64 - 1]),
        ({"dtype": 19, "halves": [0x3C00, 0xC000]}, [1, -2]),
        ({"dtype": 14, "content": b"\x80\x3f\x00\xc0"}, [1, -2]),
        ({"dtype": 8, "complex64s": [1, 2]}, [[1, 2], [1, 2]]),
        ({"dtype": 7, "content": b"\x01\x02abc"}, [[97, 0], [98, 99]]),
    ],
)
def test_decode_output_reads_every_encoding(fields, expected):
    tensor = MESSAGES.Tensor(shape={"axes": [{"length": 2}]}, **fields)
    assert decode_output("x", 7, tensor).tensors["x"].tolist() == expected


def write_events(path, events):
    payloads = (MESSAGES.DebugEvent(**event).SerializeToString() for event in events)
    path.write_bytes(b"".join(b"".join(framing.frame_record(payload)) for payload in payloads))


def create_two_host_dump(directory, run=None):
    """Copy the sample, with its traces moved to a host whose files sort before the chief's."""
    shutil.copytree(DUMPS["full_tensor"], directory)
    for path in list(directory.iterdir()):
        worker_path = path.with_name(f"tfdbg_events.1800000000.a-worker{path.suffix}")
        if path.suffix == ".graph_execution_traces":
            path.rename(worker_path)
            path.touch()
        elif path.suffix == ".metadata":
            write_events(path, [{"time": 1, "metadata": {"run": "one"}}])
            write_events(worker_path, [{"time": 2, "metadata": {"run": run or "one"}}])
        else:
            worker_path.touch()
    return directory


def test_worker_traces_are_joined_with_chief_graphs(tmp_path):
    directory, single_host = create_two_host_dump(tmp_path / "dump"), tl.load(DUMPS["full_tensor"])
    for path in directory, *directory.glob("*.graphs"):
        log = tl.load(path)
        assert (
            tl.diff(single_host, log).matches and log.contexts.names == single_host.contexts.names
        )
        assert log.check().serious[0].title.endswith("op logs")
        assert "make_tf_dump.py line 34" in log.check().serious[0].explanation


def test_another_run_in_directory_is_not_joined(tmp_path):
    log = tl.load(create_two_host_dump(tmp_path / "dump", run="two"))
    assert len(log.files) == 2 and "Some graphs are missing" in log.metadata.warnings


def create_single_op_dump(directory, mode, **tensor):
    for kind in "source_files", "stack_frames", "graphs", "graph_execution_traces":
        (directory / f"tfdbg_events.1.host.{kind}").touch()
    execution = {"type": "Abs", "mode": mode, "tensors": [tensor]}
    write_events(directory / "tfdbg_events.1.host.execution", [{"execution": execution}])
    return tl.load(directory)


def test_shape_summary_preserves_rank(tmp_path):
    """These are the numbers that TensorFlow records for the shape [2, 3, 1, 2, 1, 2, 4, 5]."""
    numbers = [0, 1, 8, 480, 1, 2, 1, 2, 4, 5]
    log = create_single_op_dump(
        tmp_path, 5, dtype=2, shape={"axes": [{"length": 10}]}, doubles=numbers
    )
    assert log[0]["Abs:0.shape"].tolist() == [-1, -1, 1, 2, 1, 2, 4, 5]
    assert "only the last six axes" in get_html_text(log)


def test_original_dtype_is_recorded(tmp_path):
    log = create_single_op_dump(tmp_path, 7, dtype=14, halves=[0x3F80])
    assert log.metadata.features["Abs:0"].original_type == "bfloat16"


@pytest.mark.parametrize(
    ("mode", "tensor", "is_checked"),
    [
        (7, {"dtype": 1, "floats": [1]}, True),
        (7, {"dtype": 25, "content": b"\x7f"}, False),
        (2, {"dtype": 2, "shape": {"axes": [{"length": 2}]}, "doubles": [0, 0]}, True),
        (5, {"dtype": 2, "shape": {"axes": [{"length": 10}]}, "doubles": [0] * 10}, False),
        (1, {}, False),
    ],
    ids=["float32", "float8", "curt_health", "shape", "no_tensor"],
)
def test_check_passes_only_if_values_or_counts_were_read(tmp_path, mode, tensor, is_checked):
    findings = create_single_op_dump(tmp_path, mode, **tensor).check()
    assert (not findings.skipped) == ("Nothing serious" in repr(findings)) == is_checked
