"""Prediction returns the same events as sequential scanning, or None."""

import io
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorlog_nb.formats.llvm import scanner, segment
from tensorlog_nb.formats.llvm.prediction import predict_events
from tensorlog_nb.formats.llvm.syntax import parse_header

from ..logs import encode_line, encode_log, get_log_path, make_spec

EVENT_LIKE_BYTES = [
    b'\n{"observation":0}\n',
    b'\n{"context":"x"}\n',
    b'{"outcome":1}\n',
    b":1}\n",
    b"\0",
]


def split_header(data):
    file = io.BytesIO(data)
    return parse_header(file.readline()), file.read()


def to_comparable(scan):
    return [part.tolist() if isinstance(part, np.ndarray) else part for part in scan]


def scan_sequentially(body, header):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scanner, "BULK_RECORD_BYTES", -1)
        return to_comparable(scanner.scan_events(body, header, len(body)))


def encode_numbered_log(lengths, width, scored, spaced):
    count = sum(lengths)
    return encode_log(
        {"x": np.ones((count, width), np.uint8)},
        scores=np.ones(count) if scored else None,
        contexts=[(f"é{index}", length) for index, length in enumerate(lengths)],
        separators=(", ", ": ") if spaced else (",", ":"),
    ).replace(b"\\u00e9", "é".encode())


@pytest.mark.parametrize("name", ["evict", "evict-scored", "inline", "inline-clang19", "priority"])
def test_compiler_log_is_predicted_from_any_observation(name):
    header, body = split_header(get_log_path(name).read_bytes())
    for start in 0, body.index(encode_line(observation=1)), body.rindex(b'{"observation"'):
        tail = body[start:]
        assert to_comparable(predict_events(tail, header, len(tail))) == scan_sequentially(
            tail, header
        )


@given(
    lengths=st.lists(st.sampled_from([0, 1, 2, 9, 10, 11, 100, 101]), min_size=1, max_size=5),
    width=st.integers(0, 40),
    scored=st.booleans(),
    spaced=st.booleans(),
)
def test_contexts_of_any_length_are_predicted(lengths, width, scored, spaced):
    header, body = split_header(encode_numbered_log(lengths, width, scored, spaced))
    assert to_comparable(predict_events(body, header, len(body))) == scan_sequentially(body, header)


@pytest.mark.parametrize("spaced", [False, True])
def test_ids_are_predicted_up_to_five_digits(spaced):
    header, body = split_header(encode_numbered_log([100_001], 1, False, spaced))
    end = body.rindex(b'{"observation"')
    assert predict_events(body, header, end).ids.tolist() == list(range(100_000))
    assert predict_events(body, header, len(body)) is None


@pytest.mark.parametrize("scored", [False, True])
def test_mutation_outside_names_and_tensors_is_detected(scored):
    header, body = split_header(encode_numbered_log([2, 0, 11], 3, scored, False))
    prediction_count = 0
    for index in range(len(body)):
        for replacement in b"", b"\n", b"7", b'"', b" ", body[index : index + 1] * 2:
            changed_body = body[:index] + replacement + body[index + 1 :]
            if scan := predict_events(changed_body, header, len(changed_body)):
                prediction_count += 1
                assert to_comparable(scan) == scan_sequentially(changed_body, header), changed_body
    assert prediction_count > 13 * 3


@settings(max_examples=300)
@given(st.integers(0, 2**32), st.integers(1, 40), st.booleans())
def test_event_like_tensors_do_not_affect_prediction(seed, width, scored):
    generator = random.Random(seed)
    lengths = [generator.randrange(4) for _ in range(3)]
    rows = [
        b"".join(generator.choices(EVENT_LIKE_BYTES, k=width))[-width:] for _ in range(sum(lengths))
    ]
    data = encode_log(
        {"x": np.frombuffer(b"".join(rows), np.uint8).reshape(-1, width)},
        scores=np.ones(len(rows)) if scored else None,
        contexts=list(zip("abc", lengths, strict=True)),
    )
    header, body = split_header(data)
    for end in (index + 1 for index, octet in enumerate(body) if octet == ord("\n")):
        if scan := predict_events(body[:end], header, end):
            assert to_comparable(scan) == scan_sequentially(body[:end], header)


@pytest.mark.parametrize(
    "next_line", [b'{"features":[]}\n', b'{"features":3}\n', b'{"features":[}\n', b'{"features"']
)
def test_segment_that_ends_in_a_header_matches_the_sequential_scan(next_line):
    header, body = split_header(encode_numbered_log([30, 40], 3, False, False))
    data, stop = body + next_line, len(body) + 1
    scan, expected = (
        segment._scan_events(data, header, stop),
        scanner.scan_events(data, header, stop),
    )
    assert to_comparable(scan)[:-1] == to_comparable(expected)[:-1]
    assert str(scan.failure) == str(expected.failure)


@pytest.mark.parametrize("name", ["x", 'x,"tensorlog_nb":'])
def test_long_headers_that_differ_in_metadata_keep_their_own(name):
    features = [make_spec(f"{name}{index}", "float32") for index in range(100)]
    for rank in range(3):
        header = parse_header(encode_line(features=features, tensorlog_nb={"rank": rank}))
        assert header.stored == {"rank": rank}
        assert list(header.specs) == [spec["name"] for spec in features]
