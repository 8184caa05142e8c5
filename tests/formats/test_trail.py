"""The trail file format: serialized names, version 1 files, the end line, and resuming."""

import json

import pytest

import tensorlog_nb as tl
from tensorlog_nb.core.trail import (
    InliningEvent,
    Location,
    ObservationEvent,
    OpEvent,
    OriginEvent,
    Phase,
    Recorder,
    SkipEvent,
)
from tensorlog_nb.core.view import get_view
from tensorlog_nb.formats.trail import is_trail_closed
from tensorlog_nb.formats.trail.records import find_last_seal, parse_records
from tensorlog_nb.formats.trail.writer import TrailWriter

from ..logs import DATA

STACK = (Location("a\udc80.py", 3, "main"),)
COMMON_RECORD = {"row": 1, "name": "n", "stack": 0, "time": 2.5, "duration": 7.0}
COUNTS_RECORD = {"tensor": "t", "nans": 4, "infs": 5}
ORIGIN_RECORD = {"phase": "between", "module_type": "Norm", "operation": "div"}
ORIGIN_RECORD |= {"precision": "float16", "previous_module": "p"}
ORIGIN_RECORD |= {"scale_overflow": True, "follows_infinity": True}


@pytest.mark.parametrize(
    ("event_type", "fields", "expected"),
    [
        (ObservationEvent, (), {"type": "observation"}),
        (InliningEvent, (False, True), {"type": "inlining", "inlined": False, "ambiguous": True}),
        (OpEvent, ("t", 4, 5, "Log"), {"type": "op", **COUNTS_RECORD, "op_type": "Log"}),
        (SkipEvent, ("inside vmap",), {"type": "skip", "reason": "inside vmap"}),
        (
            OriginEvent,
            ("t", 4, 5, Phase.BETWEEN, "Norm", "div", "float16", "p", True, True),
            {"type": "origin", **COUNTS_RECORD, **ORIGIN_RECORD},
        ),
    ],
)
def test_serialized_names_are_stable(event_type, fields, expected):
    event, writer = event_type(1, "n", STACK, 2.5, 7.0, *fields), TrailWriter([Recorder.WATCH])
    writer.add_event(event)
    data = writer.seal()
    assert json.loads(data.splitlines()[2]) == COMMON_RECORD | expected
    assert parse_records(data, "")[0].events == [event]


def test_serialized_enum_values_are_stable():
    assert " ".join(Recorder) == "remarks writer dump watch"
    assert " ".join(Phase) == (
        "parameter input forward between loss backward buffer gradient optimizer"
    )


def test_version_1_marks_become_typed_events():
    events = get_view(tl.load(DATA / "watch-1" / "train.log.gz")).events
    index = next(i for i, event in enumerate(events) if getattr(event, "nan_count", 0))
    infinity, nan = events[index - 1 : index + 1]
    assert type(events[0]) is ObservationEvent
    assert (infinity.name, infinity.phase) == ("0", Phase.FORWARD)
    assert (nan.name, nan.row, nan.follows_infinity) == ("1", 1, True)
    remarks = get_view(tl.load(DATA / "stored-1" / "remarks.log")).events
    assert {type(event) for event in remarks} == {InliningEvent}


def test_trail_is_closed_only_after_close(tmp_path):
    with tl.Writer(tmp_path / "a.log") as writer:
        writer.observe({"x": 1})
        assert not is_trail_closed(tmp_path / "a.log.trail")
    assert is_trail_closed(tmp_path / "a.log.trail")


def test_resume_continues_from_last_seal_within_log():
    def append_row(writer, row):
        writer.add_log_bytes(b"row %d" % row)
        writer.add_event(ObservationEvent(row, "", STACK))
        return writer.seal()

    original = TrailWriter([Recorder.WRITER])
    data = b"".join(append_row(original, row) for row in range(3))
    resumed_writer, kept_length = TrailWriter.resume(data, body_length=12)
    assert (
        find_last_seal(data[:kept_length], 99).log_length == resumed_writer.checkpoint.length == 10
    )
    assert data[:kept_length] + append_row(resumed_writer, 2) == data
