"""Added columns, and features whose type differs between files."""

import numpy as np
import pandas as pd
import pytest

import tensorlog_nb as tl

from ..logs import encode_log, load_without_warnings, make_log


@pytest.fixture
def log():
    return make_log({"x": [10, 20, 30, 40]}, scores=[1, 2, 3, 4])


def test_added_column_works_in_queries_and_exports(log):
    extended_log = log.with_column("y", log["x"] * 0.5)
    assert list(extended_log.features) == ["x", "y"] and "y" not in log
    assert [step["y"].item() for step in extended_log.where("y > 5").sort("-y")] == [20, 15, 10]
    assert extended_log.describe()["y"]["mean"] == 12.5
    assert list(extended_log.to_pandas()) == ["context", "id", "x", "y", "score"]
    assert extended_log.with_column("y", [0] * 4)["y"].tolist() == [0] * 4


def test_added_values_follow_view_order(log):
    selection = log[[3, 0]].with_column("y", [1.5, 2.5])
    assert selection.sort("x")["y"].tolist() == [2.5, 1.5]


def test_added_values_are_copied(log):
    extended_log = log.with_column("y", values := np.arange(4))
    values[:] = 9
    assert extended_log["y"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "values",
    [
        [1, None, 2**60 + 1, 4],
        np.ma.MaskedArray([1, 0, 2**60 + 1, 4], [0, 1, 0, 0]),
        pd.Series([1, None, 2**60 + 1, 4], dtype="Int64"),
    ],
)
def test_missing_values_are_masked_without_rounding_integers(log, values):
    extended_log = log.with_column("y", values)
    assert (
        extended_log["y"].tolist() == [1, None, 2**60 + 1, 4]
        and len(extended_log.where("missing(y)")) == 1
    )


def test_added_column_can_be_ragged_or_text(log):
    extended_log = log.with_column("y", [[1], [1, 2], None, []]).with_column(
        "s", ["a", "bc", "", "é"]
    )
    assert [part if part is None else part.tolist() for part in extended_log["y"]] == [
        [1],
        [1, 2],
        None,
        [],
    ]
    assert extended_log[3]["s"].tobytes().decode() == "é" and extended_log.features["s"].is_text


@pytest.mark.parametrize(
    ("rows", "name", "values", "message"),
    [
        ([0, 1], "x", [1, 2], "already has"),
        ([0, 1], "score", [1, 2], "already has"),
        ([0, 1], "y", [1], "has 1 value"),
        ([0, 1], "y", 1, "for each observation"),
        ([0, 1], "y", [1j, 2], "real numbers"),
        ([0, 1], "y", [2**60 + 1, 0.5], "exactly"),
        ([1, 1], "y", [1, 2], "same observation"),
    ],
)
def test_invalid_added_column_raises(log, rows, name, values, message):
    with pytest.raises(tl.UsageError, match=message):
        log[rows].with_column(name, values)


def test_score_is_accessible_as_score(log):
    assert log[1]["score"].item() == 2 and log.describe()["score"] == log.describe()["reward"]


@pytest.mark.parametrize(
    ("first", "second"),
    [([1, 2], [0.5]), (np.uint64([2**62 + 1]), [-1]), (np.int8([3]), np.float32([0.25]))],
)
def test_feature_with_different_dtypes_is_one_column(first, second):
    log = load_without_warnings(encode_log({"lr": first}) + encode_log({"lr": second}))
    assert list(log.features) == ["lr"] and len(log.where("lr < 0.9")) == 1
    assert log["lr"].ravel().tolist() == [*np.ravel(first).tolist(), *np.ravel(second).tolist()]


def test_integers_that_float_would_round_get_separate_column_and_warning():
    log = load_without_warnings(encode_log({"n": [2**60 + 1]}) + encode_log({"n": [0.5]}))
    assert (log[0]["n"].item(), log[1]["n_2"].item()) == (2**60 + 1, 0.5)
    assert "split in two" in repr(log)


def test_refresh_keeps_roles_and_does_not_change_earlier_results(tmp_path):
    data = encode_log({"x": [1, 2, 3]}, contexts=[("", 2), ("", 1)])
    (path := tmp_path / "a.log").write_bytes(data[: data.rindex(b'{"context"')])
    (tmp_path / "keys").write_text("named")
    log = tl.load(path, keys=tmp_path / "keys").with_roles(action="x").with_column("y", [7, 8])
    step, description = log[1], log.describe()
    path.write_bytes(data)
    assert log.refresh().contexts.names == ["named", ""] and log.metadata.roles["action"] == "x"
    assert log["y"].tolist() == [7, 8, None]
    assert "of 2" in repr(step) and description["x"]["count"] == 2


@pytest.mark.parametrize("values", [[4, 5, 6], [4, 5], [4, 5, 6, 7]])
def test_refresh_after_rerun_loads_new_run(values, tmp_path):
    (path := tmp_path / "a.log").write_bytes(encode_log({"x": [1, 2, 3]}))
    log = tl.load(path).with_column("y", [7, 8, 9])
    path.write_bytes(encode_log({"x": values}))
    assert log.refresh()["x"].ravel().tolist() == values and "y" not in log
