"""Vectorized decoding returns the same steps as protobuf, or None."""

import numpy as np
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorlog_nb.formats.trace.reader import MESSAGES
from tensorlog_nb.formats.trace.uniform import decode_uniform_steps

VARINT_BOUNDARIES = [
    sign * 2**bits + shift for bits in range(7, 63, 7) for sign in (1, -1) for shift in (-1, 0)
]
VALUES = {
    "int64_list": st.integers(0, 127)
    | st.sampled_from(VARINT_BOUNDARIES)
    | st.integers(-(2**63), 2**63 - 1),
    "float_list": st.floats(width=32, allow_nan=False),
}


@st.composite
def draw_feature(draw):
    kind, size = draw(st.sampled_from(list(VALUES))), draw(st.integers(1, 4))
    step = st.lists(VALUES[kind], min_size=size, max_size=size)
    records = draw(st.lists(st.lists(step, min_size=1, max_size=4), min_size=1, max_size=3))
    lists = [MESSAGES.FeatureList(steps=[{kind: {"value": v}} for v in steps]) for steps in records]
    return records, [message.SerializeToString() for message in lists]


@given(draw_feature())
def test_valid_steps_are_decoded(feature):
    records, lists = feature
    decoded_steps = decode_uniform_steps(lists)
    assert decoded_steps.values.tolist() == [step for steps in records for step in steps]
    assert decoded_steps.counts.tolist() == list(map(len, records))


@settings(max_examples=600)
@given(draw_feature(), st.data())
def test_mutated_byte_yields_protobuf_values_or_none(feature, data):
    first, *other_steps = feature[1]
    offset, octet = data.draw(st.integers(0, len(first) - 1)), data.draw(st.integers(0, 255))
    lists = [first[:offset] + bytes([octet]) + first[offset + 1 :], *other_steps]
    if (decoded_steps := decode_uniform_steps(lists)) is not None:
        try:
            steps = [step for part in lists for step in MESSAGES.FeatureList.FromString(part).steps]
        except DecodeError:
            raise AssertionError("protobuf rejects what was decoded") from None
        expected = [[*step.int64_list.value, *step.float_list.value] for step in steps]
        np.testing.assert_array_equal(decoded_steps.values, np.array(expected))
