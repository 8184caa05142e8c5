"""Well-framed but invalid input yields a result or a `TensorLogError`, and nothing else.

Checksums and lengths are valid, so that the corruption reaches the decoders. Each input starts with
valid data, which must load regardless of what follows.
"""

import io
import json
import math
import re
from contextlib import chdir, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from google_crc32c import value as checksum
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tensorlog_nb as tl
from tensorlog_nb.cli.commands import COMMANDS
from tensorlog_nb.cli.dispatch import build_parser, iter_output_text, run_command
from tensorlog_nb.core.view import get_view
from tensorlog_nb.formats.bridge.messages import read_message
from tensorlog_nb.formats.tfdbg.tensors import MESSAGES as DUMP
from tensorlog_nb.formats.trace.reader import MESSAGES as TRACE
from tensorlog_nb.storage import framing

from ..logs import encode_line, encode_log, load_without_warnings, make_spec

few_examples = settings(max_examples=30)


def sample_from(*values):
    return st.sampled_from(values)


def make_short_lists(elements, max_size=3):
    return st.lists(elements, max_size=max_size)


NAMES = sample_from(
    "a", "b", "a.py", "", "reward", "mask", "id", "line", "\0", "~nobody/a.c", "é" * 300
)
INTEGERS = sample_from(0, 1, 2, 3, -1, 2**31 - 1, 2**63 - 1, -(2**63))
FLOATS = sample_from(
    0.0, 1.0, 2.0, -1.5, 3e38, 1e308, -1e308, 5e-324, math.inf, -math.inf, math.nan
)
SCALARS = INTEGERS | FLOATS | NAMES | sample_from(None, True, 2**63, 2**64, 10**400, "\ud800")
VALUES = st.recursive(SCALARS, make_short_lists, max_leaves=4) | st.dictionaries(
    NAMES, SCALARS, max_size=1
)
DTYPES = sample_from("float32", "float64", "int8", "uint8", "int64", "uint64")


@contextmanager
def allow_input_error():
    """Accept a `TensorLogError` with a message instead of a result."""
    try:
        yield
    except tl.TensorLogError as error:
        assert str(error)


def check_display(result):
    bundle = result._repr_mimebundle_()
    assert "\0" not in bundle["text/plain"] and bundle["text/html"].encode().endswith(b"</div>")


def exercise_log(log):
    """Run every analysis. Only a trail is parsed lazily, and so may raise."""
    with allow_input_error() if get_view(log).log_index.recorders else nullcontext():
        results = [log, log.check(), log.describe(), log.contexts]
        results += [log[index] for index in {0, len(log) - 1} if len(log)]
        for result in results + [log[name] for name in list(log.features)[:3]]:
            check_display(result)
    assert all(len(column) == len(log) for column in log.to_numpy().values())
    if get_view(log).log_index.recorders:
        exercise_sources(log)


def exercise_sources(log):
    for profile in False, True:
        with allow_input_error():
            check_display(files := log.source(profile=profile))
            for item in files[:2]:
                check_display(log.source(item.path, profile=profile))
    with allow_input_error():
        assert len(log.to_pandas()) == len(log)


def load_and_exercise(source, name="valid"):
    log = load_without_warnings(source)
    assert log[0][name].ravel().tolist() == [7]
    exercise_log(log)


@contextmanager
def enter_directory(files):
    with TemporaryDirectory() as directory, chdir(directory):
        for name, data in files.items():
            Path(name).write_bytes(data)
        yield Path(directory)


def encode_records(messages):
    return b"".join(
        part for item in messages for part in framing.frame_record(item.SerializeToString())
    )


@st.composite
def draw_tensor(draw):
    """Return a spec and matching bytes."""
    dtype, shape = np.dtype(draw(DTYPES)), draw(make_short_lists(sample_from(1, 2, 0, 33), 2))
    with np.errstate(all="ignore"):
        values = np.array(draw(st.lists(FLOATS, min_size=1, max_size=3))).astype(dtype)
    return make_spec(draw(NAMES), dtype.name, shape), np.resize(values, shape).tobytes()


@st.composite
def draw_message(draw):
    """Return a header line, of which one field may be invalid, and its original payload."""
    drawn_tensors = draw(make_short_lists(draw_tensor()))
    specs = [item for item, _ in drawn_tensors]
    if specs and draw(st.integers(0, 3)) == 3:
        specs[-1][draw(sample_from("name", "port", "shape", "type"))] = draw(
            VALUES | make_short_lists(INTEGERS)
        )
    return encode_line(features=specs), b"".join(data for _, data in drawn_tensors)


@few_examples
@given(
    make_short_lists(st.tuples(draw_message(), make_short_lists(INTEGERS | VALUES), NAMES | VALUES))
)
def test_llvm_log_raises_only_tensorlog_errors(parts):
    data = encode_log({"valid": [7]})
    for (header, payload), numbers, context in parts:
        data += header + encode_line(context=context)
        data += b"".join(encode_line(observation=item) + payload + b"\n" for item in numbers)
    load_and_exercise(data)


@few_examples
@given(make_short_lists(draw_message(), 4))
def test_bridge_bytes_raises_only_tensorlog_errors(messages):
    messages.insert(0, (encode_line(features=[make_spec("valid", "uint8")]), b"\7"))
    load_and_exercise(
        b"".join(framing.frame_message(head + data + b"\n") for head, data in messages)
    )


@few_examples
@given(
    make_short_lists(
        st.dictionaries(
            NAMES,
            VALUES | make_short_lists(INTEGERS) | make_short_lists(make_short_lists(FLOATS)),
            max_size=3,
        ),
        4,
    )
)
def test_bridge_json_raises_only_tensorlog_errors(messages):
    messages.insert(0, {"valid": 7})
    load_and_exercise(
        b"".join(framing.frame_message(json.dumps(item).encode()) for item in messages)
    )


@pytest.mark.parametrize(
    ("body", "message"),
    [(b'{"a":"inf' + b'\\"' * 10**5, "no JSON"), (b'{"a":%b}' % (b"[" * 40 + b"]" * 40), "deeper")],
    ids=["quotes", "lists"],
)
def test_invalid_json_is_reported(body, message):
    log = load_without_warnings(framing.frame_message(b'{"a":1}') + framing.frame_message(body))
    assert len(log) == 1 and message in str(log.problems[0])


def test_unprefixed_message_ends_at_closing_brace():
    text = '}"' * 10**5 + "\\"
    stream = io.BytesIO(json.dumps({"text": text}).encode() + b"next")
    assert read_message(stream)[1] == text.encode() and stream.read() == b"next"


def test_messages_may_have_distinct_headers():
    heads = (
        encode_line(features=[make_spec("a", "uint8", [1, 1]) | {"port": index}])
        for index in range(1000)
    )
    data = (
        framing.frame_message(b"%b%c\n" % (head, index % 256)) for index, head in enumerate(heads)
    )
    assert load_without_warnings(b"".join(data))["a"].ravel().tolist() == [
        index % 256 for index in range(1000)
    ]


def make_optional_dicts(**fields):
    return st.fixed_dictionaries({}, optional=fields)


def make_required_dicts(**fields):
    return st.fixed_dictionaries(fields)


STEPS = st.one_of(
    make_required_dicts(float_list=make_required_dicts(value=make_short_lists(FLOATS))),
    make_required_dicts(int64_list=make_required_dicts(value=make_short_lists(INTEGERS))),
    make_required_dicts(
        bytes_list=make_required_dicts(value=make_short_lists(st.binary(max_size=3)))
    ),
    make_optional_dicts(
        float_list=make_optional_dicts(),
        int64_list=make_required_dicts(value=make_short_lists(INTEGERS)),
    ),
)
LISTS = make_short_lists(STEPS).map(
    lambda steps: TRACE.FeatureList(steps=steps).SerializeToString()
)


@few_examples
@given(
    make_short_lists(
        make_short_lists(make_required_dicts(name=NAMES.map(str.encode), feature_list=LISTS))
    )
)
def test_trace_raises_only_tensorlog_errors(episodes):
    steps = TRACE.FeatureList(steps=[{"int64_list": {"value": [7]}}]).SerializeToString()
    episodes.insert(0, [{"name": b"valid", "feature_list": steps}])
    load_and_exercise(
        encode_records(TRACE.SequenceExample(feature_lists={"entries": e}) for e in episodes)
    )


SMALL = sample_from(0, 1, 2, -1, 2**31 - 1)
IDS = sample_from("a", "b")
MODES = sample_from(7, 0, 2, 3, 4, 5)
STACKS = make_required_dicts(frame_ids=make_short_lists(IDS))
LENGTHS = sample_from(1, 2, 0, 5, 10, 11, -1, 2**26, 2**62)
TENSORS = st.builds(
    lambda dtype, lengths, values: (
        {"dtype": dtype, "shape": {"axes": [{"length": item} for item in lengths]}} | values
    ),
    sample_from(1, 2, 7) | st.integers(0, 24),
    make_short_lists(LENGTHS, 2),
    make_optional_dicts(
        floats=make_short_lists(FLOATS),
        doubles=make_short_lists(FLOATS),
        ints=make_short_lists(SMALL),
        halves=make_short_lists(SMALL),
    )
    | make_optional_dicts(
        strings=make_short_lists(st.binary(max_size=3)), content=st.binary(max_size=8)
    ),
)
LOCATIONS = make_required_dicts(file=sample_from(0, 1, -1), line=SMALL, function=NAMES)
EVENTS = {
    "source_files": {"source_file": make_required_dicts(path=NAMES, lines=make_short_lists(NAMES))},
    "stack_frames": {"frame": make_required_dicts(id=IDS, location=LOCATIONS)},
    "graphs": {"op": make_required_dicts(type=NAMES, name=IDS, graph_id=IDS, stack=STACKS)},
    "execution": {
        "execution": make_required_dicts(
            type=NAMES, mode=MODES, tensors=make_short_lists(TENSORS), stack=STACKS
        )
    },
    "graph_execution_traces": {
        "trace": make_required_dicts(
            graph_id=IDS, op_name=IDS, slot=SMALL, mode=MODES, tensor=TENSORS
        )
    },
}


def make_dump_files(**events):
    return {
        f"tfdbg_events.1.host.{kind}": encode_records(
            DUMP.DebugEvent(**e) for e in events.get(kind, [])
        )
        for kind in EVENTS
    }


@few_examples
@given(
    make_required_dicts(
        **{
            kind: make_short_lists(make_required_dicts(time=FLOATS, **event))
            for kind, event in EVENTS.items()
        }
    )
)
def test_dump_raises_only_tensorlog_errors(events):
    valid = {"graph_id": "g", "op_name": "valid", "mode": 7, "tensor": {"dtype": 3, "ints": [7]}}
    events["graph_execution_traces"].insert(0, {"trace": valid})
    with enter_directory(make_dump_files(**events)) as directory:
        load_and_exercise(directory, "valid:0")


@pytest.mark.parametrize("tensor", [{"dtype": 1, "floats": [7]}, {"dtype": 7, "strings": [b"\7"]}])
def test_repeated_last_value_is_limited(tensor):
    draw_tensor = (tensor | {"shape": {"axes": [{"length": item}]}} for item in (3, 2**26))
    runs = [{"execution": {"type": "op", "mode": 7, "tensors": [item]}} for item in draw_tensor]
    with enter_directory(make_dump_files(execution=runs)) as directory:
        log = load_without_warnings(directory)
    assert log["op:0"].ravel().tolist() == [7, 7, 7] and len(log.problems) == 1


def test_dump_name_and_frame_expansion_is_limited():
    run = {"type": "a" * 10**5, "mode": 7, "stack": {"frame_ids": ["f"] * 1000}}
    files = make_dump_files(
        source_files=[{"source_file": {"path": "a.py"}}],
        stack_frames=[{"frame": {"id": "f", "location": {"line": 1}}}],
        execution=[{"execution": run}],
    )
    with enter_directory(files) as directory:
        (mark,) = get_view(tl.load(directory)).log_index.trail.events
    assert (len(mark.name), len(mark.stack)) == (256, 128)


LOG = encode_log({"x": [1.0, math.nan, 2.0]}, scores=[1, 2, None])
TRAIL = [
    {"tensorlog_trail": 1, "recorders": ["writer", "remarks"]},
    {"file": ["a.py", "a.py", "", 0, [[2, "step()"]]]},
    {"stack": [["a.py", 2, "f"]]},
    [0, "g", 0, 1.0, None, "", True, False, "", 0, 0],
    [2, "g", 0, 2.0, 1e6],
]


def seal_trail(trail, seal=list):
    data = b"".join(json.dumps(item, separators=(",", ":")).encode() + b"\n" for item in trail)
    body = LOG.partition(b"\n")[2]
    return data + encode_line(seal=seal([len(body), checksum(body), checksum(data)]))


@contextmanager
def load_with_trail(trail):
    with enter_directory({"a.log": LOG, "a.log.trail": trail}):
        yield tl.load("a.log")


@st.composite
def mutate_value(draw, value):
    """Return `value` with one item replaced, usually by one of a similar type."""
    if not isinstance(value, list | dict) or not value or draw(st.integers(0, 9)) == 9:
        return draw((NAMES if isinstance(value, str) else INTEGERS | FLOATS) | VALUES)
    key = draw(sample_from(*(value if isinstance(value, dict) else range(len(value)))))
    copy = value.copy()
    copy[key] = draw(mutate_value(value[key]))
    return copy


@few_examples
@given(st.data(), st.integers(0, len(TRAIL)))
def test_mutated_trail_raises_only_tensorlog_errors(data, index):
    if index == len(TRAIL):
        trail = seal_trail(TRAIL, lambda fields: data.draw(mutate_value(fields)))
    else:
        trail = seal_trail(
            [*TRAIL[:index], data.draw(mutate_value(TRAIL[index])), *TRAIL[index + 1 :]]
        )
    with load_with_trail(trail) as log:
        exercise_log(log)


@cache
def make_saved_log():
    log = load_without_warnings(LOG + encode_log({"x": [3.0]}, scores=[4])).with_roles(
        action="x", better="lower"
    )
    with enter_directory({}):
        log[[3, 0, 1]].save("a.log")
        header, _, body = Path("a.log").read_bytes().partition(b"\n")
    return json.loads(header), body


@settings(max_examples=150)
@given(st.data())
def test_mutated_stored_metadata_raises_only_tensorlog_errors(data):
    header, body = make_saved_log()
    stored_metadata = data.draw(mutate_value(header["tensorlog_nb"]))
    is_later = isinstance(stored_metadata, dict) and stored_metadata.get("version") != 1
    with allow_input_error() if is_later else nullcontext():
        log = load_without_warnings(
            encode_line(**header | {"tensorlog_nb": stored_metadata}) + body
        )
        assert sorted(map(str, log["x"].ravel().tolist())) == ["1.0", "3.0", "nan"]
        exercise_log(log)
        check_display(log.metadata)
        check_display(tl.compare(log, log))


@cache
def make_saved_table(suffix):
    with enter_directory({}):
        load_without_warnings(LOG).save(f"a{suffix}")
        return Path(f"a{suffix}").read_bytes()


@pytest.mark.parametrize("suffix", [".parquet", ".npz"])
@settings(max_examples=150)
@given(st.data())
def test_corrupt_table_yields_no_wrong_value(suffix, data):
    valid = make_saved_table(suffix)
    offset, flip = data.draw(st.integers(0, len(valid) - 1)), data.draw(sample_from(0, 1, 16, 255))
    with allow_input_error() if flip else nullcontext():
        log = load_without_warnings(
            valid[:offset] + bytes([valid[offset] ^ flip]) + valid[offset + 1 :]
        )
        values = [column.ravel().tolist() for column in log.to_numpy().values()]
        assert str(values) == "[[1.0, nan, 2.0]]" or log.problems or log.metadata.warnings


@pytest.mark.parametrize("field_value", [2.0, "2", None])
def test_seal_requires_integers(field_value):
    with load_with_trail(seal_trail(TRAIL, lambda fields: [field_value, *fields[1:]])) as log:
        assert log[0].location is None and "corrupt" in repr(log)


@pytest.mark.parametrize(
    "mark", [[1, "", 0, 10**400], [1, "", 0, 1.0, 10**400], [1, "", 1, None, None, "", True]]
)
def test_invalid_trail_event_is_reported(mark):
    with load_with_trail(seal_trail([*TRAIL, {"stack": []}, mark])) as log:
        assert "corrupt" in repr(log[1])


def test_deep_stack_keeps_innermost_frames():
    stack = {"stack": [["a.py", index + 1, ""] for index in range(1000)]}
    with load_with_trail(seal_trail([TRAIL[0], stack, [0, "", 0]])) as log:
        assert log.source("a.py", whole_stack=True).lines == list(range(873, 1001))


REMARKS = tl.sample("inline.opt.yaml").read_text().split("...\n")[:3]
YAML = sample_from(
    "", "[a]", "{a: b}", "*x", "&x y", "!!python/name:os", "'", "-1", "9" * 30, "9" * 5000
)
YAML |= sample_from(
    "true", "ForceStop", '"\\0"', '"\\ud800"', "~nobody/a.c", "a" * 300, "_Z" + "1" * 99
)
FIELDS = sample_from(
    "Name", "File", "Line", "Function", "Callee", "ShouldInline", "node_count", "Args"
)


@few_examples
@given(
    make_short_lists(st.tuples(st.integers(0, 2), FIELDS, YAML)),
    st.just([0, 1, 2]) | make_short_lists(st.integers(0, 2)),
)
@example([], [0, 1, 2])
def test_mutated_remarks_raises_only_tensorlog_errors(changes, order):
    remarks = list(REMARKS)
    for index, field, text in changes:
        old_field = re.search(rf"\b{field}:[^,\n]*", remarks[index])[0]
        remarks[index] = remarks[index].replace(old_field, f"{field}: {text}")
    with enter_directory({"remarks": "".join(remarks[index] for index in order).encode()}):
        load_without_warnings("inline")[:3].save("a.log")
        log = tl.load("a.log")
        with allow_input_error() if changes or order != [0, 1, 2] else nullcontext():
            exercise_sources(log := log.with_remarks("remarks"))
            check_display(log[0])


ARGUMENTS = sample_from("a", "logs:0", "mask", "mask[0]", "callee_users[", "", "[", "(", "*")
ARGUMENTS |= sample_from(
    "0", "1", "-1", "9" * 20, "9" * 5000, "nan", "inf", "1e999", "²", "\0", "\udc80"
)
ARGUMENTS |= sample_from("[0, inf]", ">1ms", "<1e99h", "1-3", "1,2", "kernels.cpp", "id > 3", "--")
# Named one by one, so that no command that writes files or runs programs gets random words.
READ_ONLY_COMMANDS = [
    "info",
    "list",
    "print",
    "dump",
    "source",
    "check",
    "where",
    "describe",
    "contexts",
]
READ_ONLY_COMMANDS += ["agreement", "rank", "compare", "files"]
WRITE_OPTIONS = {"-w", "--write", "--write_path"}


@settings(max_examples=100)
@given(st.data())
def test_command_line_raises_only_tensorlog_errors(data):
    name = data.draw(sample_from(*READ_ONLY_COMMANDS))
    options = sample_from(*sorted({*build_parser(COMMANDS[name], None).options} - WRITE_OPTIONS))
    argv = [name, str(tl.sample(data.draw(sample_from("inline", "tfdbg"))))]
    argv += data.draw(make_short_lists(ARGUMENTS, 1))
    for pair in data.draw(make_short_lists(st.tuples(options, ARGUMENTS) | st.tuples(options), 2)):
        argv += pair
    is_valid = len(argv) == 2 and name in ("info", "list", "check", "describe", "contexts")
    with enter_directory({}), nullcontext() if is_valid else allow_input_error():
        assert "".join(iter_output_text(run_command(argv, None)[0])) or not is_valid


ATOMS = sample_from(
    "line", "path", "callee", "inlined", "time", "id", "index", "file", "context", "x"
)
ATOMS |= sample_from(
    "`x`", "``", "score", "1ms", "1.2.3s", "1j", "b''", "None", "...", "f'{x}'", "()"
)
ATOMS |= sample_from(
    "'a'", "'\\ud800'", "0", "1e999", "9" * 30, "0x" + "f" * 5000, "[1, 'a']", "[0, 1s)"
)
FORMS = sample_from("{} < {}", "{} == {}", "{} in {}", "{} & {}", "{} ** {}", "{} % {}", "{}[{}]")
FORMS |= sample_from(
    "{}[::{}]", "{} in [{}]", "max({})", "len({})", "sqrt({})", "-{}", "({}, {})", "{}({})"
)


@settings(max_examples=200)
@given(st.recursive(ATOMS, lambda item: st.builds(str.format, FORMS, item, item), max_leaves=4))
def test_query_raises_only_tensorlog_errors(query):
    with load_with_trail(seal_trail(TRAIL)) as log:
        assert len(log.where("x > 1 and line == 2")) == 1
        with allow_input_error():
            assert len(log.where(query)) <= len(log)
        with allow_input_error():
            assert len(log.sort(query)) == len(log)


@pytest.mark.parametrize(
    ("query", "message"),
    [(f"f(0x{'f' * 5000})", "bits"), ('"\\' * 9000, "cannot be parsed")],
    ids=["hex", "quotes"],
)
def test_oversized_query_raises(query, message):
    with pytest.raises(tl.TensorLogError, match=message):
        load_without_warnings(LOG).where(query)


def test_exponential_symbol_stays_mangled():
    name = "_Z1f1AI1BE" + "".join(
        f"S_IS{index}_S{index}_E" for index in "123456789ABCDEFGHIJKLMNOPQ"
    )
    assert "_Z1f1A" in repr(
        load_without_warnings(encode_log({"x": [1]}, contexts=[(name, 1)])).contexts
    )


def test_missing_values_and_padding_are_limited():
    names = b"".join(framing.frame_message(b'{"a%d":1}' % index) for index in range(19_000))
    uneven_list = TRACE.FeatureList(steps=[{"bytes_list": {"value": [b"a" * 9000, *[b""] * 9000]}}])
    entry = {"name": b"a", "feature_list": uneven_list.SerializeToString()}
    trace = encode_records([TRACE.SequenceExample(feature_lists={"entries": [entry]})])
    assert "missing tensors" in str(load_without_warnings(names).problems[0])
    assert "padding of a list" in str(load_without_warnings(trace).problems[0])


def test_column_rank_is_limited():
    with pytest.raises(tl.TensorLogError, match="invalid shape"):
        load_without_warnings(encode_line(features=[make_spec("a", shape=[1] * 32)]))


def test_oversized_pattern_raises():
    with pytest.raises(tl.TensorLogError, match="In the pattern"):
        load_without_warnings("tfdbg").source("a{99999999999}")


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("?push_back@?$vector@HV?$allocator@H@std@@@std@@QEAAXAEBH@Z", "std::vector<int"),
        ("?f@@YAX" + "V?$A@" * 40 + "VB@@" + "V1@@@" * 40 + "@Z", "?f@@YAX"),
        ("_RNvCs15kBYyAo9fc_7mycrate7example", "mycrate::example"),
    ],
)
def test_other_manglings_are_limited(name, shown):
    assert shown in repr(
        load_without_warnings(encode_log({"x": [1]}, contexts=[(name, 1)])).contexts
    )
