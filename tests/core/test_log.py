import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorlog_nb as tl

from ..logs import encode_line, encode_log, load_without_warnings, make_log, make_spec

COUNT = 30
# Joined from three logs, so that selections cross blocks.
JOINED = load_without_warnings(
    b"".join(
        encode_log(
            {"x": np.arange(at, at + 10)},
            scores=range(at, at + 10),
            contexts=[(f"a{at}", 4), ("none", 0), (f"b{at}", 6)],
        )
        for at in (0, 10, 20)
    )
)


@given(st.data())
def test_selections_compose_as_in_numpy(data):
    log, expected = JOINED, np.arange(COUNT)
    names = np.array([item.context for item in JOINED])
    for _ in range(3):
        size = len(expected)
        numbers = st.lists(st.integers(-size, size - 1)) if size else st.just([])
        masks = st.lists(st.booleans(), min_size=size, max_size=size)
        key = data.draw(st.slices(size) | numbers | masks)
        log, expected = log[key], expected[key]
        assert log["x"].ravel().tolist() == log.scores.tolist() == expected.tolist()
        assert [int(item["x"]) for item in log] == expected.tolist()
        assert [log[index].score for index in range(len(log))] == expected.tolist()
        assert {item.name: item.scores.tolist() for item in log.contexts} == {
            name: sorted(expected[names[expected] == name]) for name in names[expected]
        }


def test_column_comparison_is_mask():
    assert JOINED[JOINED["x"] >= 28].scores.tolist() == [28, 29]
    log = load_without_warnings("missing-outcomes")
    assert log[log.scores < 99]["x"].tolist() == [[1], [3]]


@pytest.mark.parametrize(
    "key", [30, -31, [0, 30], [True], np.ones((30, 2), bool), 1.5, (1, 0), None]
)
def test_invalid_key_raises_index_error(key):
    with pytest.raises(IndexError) as error:
        JOINED[key]
    assert isinstance(error.value, tl.TensorLogError)


def test_unknown_name_suggests_close_matches():
    log = load_without_warnings("evict")
    for container in log, log[0], log.features:
        with pytest.raises(KeyError, match="Did you mean 'liverange_size'"):
            container["live_range_size"]
    with pytest.raises(KeyError, match="demo::scramble"):
        log.context("scramble")


def test_context_is_found_by_raw_or_demangled_name():
    log = load_without_warnings("evict")
    raw = log.contexts[7].name
    assert raw.startswith("_ZN4demo8scramble")
    for name in raw, "demo::scramble(unsigned int*, int)":
        assert (log.context(name).name, len(log.context(name))) == (raw, 34)
    assert (log.context(raw)[3].id, log.context(raw)[3].context) == (3, raw)


def test_duplicate_suffix_never_collides_with_real_name():
    data = encode_line(features=[make_spec(name, "uint8") for name in ("x", "x", "x_2")])
    log = load_without_warnings(data + encode_line(observation=0) + b"\1\2\3\n")
    assert {name: int(item) for name, item in log[0].items()} == {"x": 1, "x_3": 2, "x_2": 3}


def test_concatenated_schemas_keep_every_value():
    first = encode_log(
        {"same": [1], "wide": np.int8([2]), "kind": [2**60 + 1], "shape": [[1, 2]], "old": [5]}
    )
    second = encode_log(
        {"same": [2], "wide": [2**40], "kind": [0.5], "shape": [[3, 4, 5]]}, scores=[9]
    )
    log = load_without_warnings(first + second)
    assert log["same"].tolist() == [[1], [2]]
    assert log["wide"].tolist() == [[2], [2**40]]
    assert log["kind"].tolist() == [[2**60 + 1], [None]]
    assert log["kind_2"].tolist() == [[None], [0.5]]
    assert [item.tolist() for item in log["shape"]] == [[1, 2], [3, 4, 5]]
    assert log.scores.tolist() == [None, 9]
    assert "old" in log[0] and "old" not in log[1] and log[0].score is None
    assert log[0]["wide"].dtype == np.int8
    assert log.contexts[1]["shape"].shape == (1, 3)
    assert "int64 [?]" in repr(log) and "3, 4, 5" in repr(log["shape"])


def test_changing_export_does_not_change_log():
    log = make_log({"x": [1, 2]})
    log.to_numpy()["x"][:] = 0
    column = log["x"]
    column += 5
    assert (column.tolist(), log["x"].tolist()) == ([[6], [7]], [[1], [2]])
    for shared_tensor in log["x"], log[0]["x"], next(iter(log))["x"]:
        with pytest.raises(ValueError, match="read-only"):
            np.asarray(shared_tensor)[...] = 0


@pytest.mark.parametrize("key", [slice(None, None, 0), slice(0.5, 2), slice("a"), 1.5])
def test_invalid_slice_raises_clear_error(key):
    log = tl.load(tl.sample())
    for sequence in log, log[::2], log.contexts, log.files, log["progress"]:
        with pytest.raises(tl.TensorLogError):
            sequence[key]
