import operator
import warnings
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorlog_nb as tl
from tensorlog_nb.core.view import get_view

from ..logs import encode_log, load_without_warnings, make_log

INLINE, EVICT = load_without_warnings("inline"), load_without_warnings("evict-scored")
SCALARS = {name: values[:, 0] for name, values in INLINE.to_numpy().items()}
COST, USERS = SCALARS["cost_estimate"], SCALARS["callee_users"]
SIZE, LEGAL = (np.asarray(EVICT[name])[:, 0] for name in ("liverange_size", "mask"))


def get_rows(log):
    return [step.row for step in log]


@pytest.mark.parametrize(
    ("log", "query", "expected"),
    [
        (INLINE, "cost_estimate > 100 and callee_users != 2", (COST > 100) & (USERS != 2)),
        (INLINE, "cost_estimate>100 & ~(callee_users=2)", (COST > 100) & (USERS != 2)),
        (
            INLINE,
            " -5 <= cost_estimate // 7 < 3\nOR id = 64",
            (COST >= -35) & (COST < 21) | (np.arange(65) == 64),
        ),
        (INLINE, "callee_users not in [1, 2]", USERS > 2),
        (INLINE, "inlining_default", SCALARS["inlining_default"] == 1),
        (EVICT, "any(isnan(use_def_density))", np.isnan(EVICT["use_def_density"]).any((1, 2))),
        (EVICT, "liverange_size[0, -1] < 0.5", SIZE[:, -1] < 0.5),
        (EVICT, "sum(mask[..., :16:2]) == 7", LEGAL[:, :16:2].sum(1) == 7),
        (EVICT, "mean(liverange_size) > .9", SIZE.mean(1, where=LEGAL == 1) > 0.9),
        (
            EVICT,
            "argmin(liverange_size) == index_to_evict",
            np.where(LEGAL, SIZE, 9).argmin(1) == EVICT["index_to_evict"][:, 0],
        ),
        (EVICT, "score > 600", EVICT.scores > 600),
        (EVICT, "'blur<float>' in context", ["blurIf" in step.context for step in EVICT]),
        (
            EVICT,
            "context == 'demo::scramble(unsigned int*, int)'",
            ["scramble" in s.context for s in EVICT],
        ),
    ],
)
def test_queries_agree_with_numpy(log, query, expected):
    assert get_rows(log.where(query)) == np.flatnonzero(expected).tolist() != []


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("big == 9223372036854775807", [1]),
        ("big == 2**63 - 1", [1]),
        ("big + 1 > 9223372036854775807", [1]),
        ("big * big - 1 > 2 ** 120", [0, 1]),
        ("big < 9223372036854775808.0", [0, 1]),
        ("small - 5 < 0", [0]),
        ("sum(small * 0 + big) % 2 == 1", [1]),
        ("10 // small == 0", [1]),
        ("`a b/c:0` == 0.1", [0]),
        ("`id` == 7 and id == 7 and id_ == 1", [1]),
        ("score >= 0", [0]),
        ("not score >= 0", []),
        ("score > 9 or small == 255", [1]),
        ("missing(score)", [1]),
    ],
)
def test_query_handles_large_integers_quoted_names_and_missing_values(query, expected):
    columns = {"big": [2**63 - 2, 2**63 - 1], "small": np.uint8([0, 255]), "id": [6, 7]}
    log = make_log(columns | {"a b/c:0": np.float32([0.1, 0.2])}, scores=[0, None])
    assert get_rows(log.where(query)) == expected


def test_query_handles_ragged_and_missing_columns():
    log = load_without_warnings(
        encode_log({"x": [[1, 2]]})
        + encode_log({"x": [[3, 4, 5]], "y": [1]})
        + encode_log({"y": [0]})
    )
    assert [get_rows(log.where(q)) for q in ("x[-1] == 2", "x[2] > 0", "len(x) > 1", "y == 0")] == [
        [0],
        [1],
        [0, 1],
        [2],
    ]


@pytest.mark.parametrize(
    "query",
    [
        "__import__('os').system('true')",
        "mask.real",
        "(lambda: 1)()",
        "[x for x in mask]",
        "open('f')",
        "mask > 0",
        "index_to_evict & 1 == 1",
        "mask[5, 5]",
        "mask[0, :2] + mask[0, :3]",
        "progress == nan",
        "context > 1",
        "progress >",
        "-" * 5000 + "1",
        "1+" * 9000 + "1",
        "(" * 999 + ")" * 999,
    ],
    ids=lambda query: query[:30],
)
def test_invalid_query_raises(query):
    with pytest.raises(tl.TensorLogError):
        EVICT.where(query)


ATOMS = st.sampled_from(["floats", "int64s", "uint64s[0]", "int8s", "score", "0", "-1.5", "10**30"])
ATOMS |= st.sampled_from(["context", "'a'", "inf", "1" + "0" * 400, "uint8s", "True"])
OPERATORS = st.sampled_from(["+", "-", "*", "/", "//", "%", "**", "<", "==", "and", "or", "in"])
CALLS = st.sampled_from(
    ["any", "sum", "min", "std", "argmax", "abs", "log", "missing", "not ", "-"]
)
QUERIES = st.recursive(
    ATOMS,
    lambda inner: (
        st.builds("({} {} {})".format, inner, OPERATORS, inner)
        | st.builds("{}({})".format, CALLS, inner)
        | st.builds("{}[{}]".format, inner, st.sampled_from(["0", ":0", "..., -1"]))
    ),
    max_leaves=5,
)


@given(QUERIES)
def test_random_query_is_consistent_across_slices_or_raises(query):
    log = load_without_warnings("all-types")
    with suppress(tl.TensorLogError):
        assert get_rows(log[:9].where(f"any({query})")) == [
            row for row in get_rows(log.where(f"any({query})")) if row < 9
        ]


def test_sorting_is_stable_and_puts_nan_last():
    log = make_log({"x": [2, np.nan, 1, 2, np.inf]})
    assert get_rows(log.sort("x")) == [2, 0, 3, 4, 1]
    assert get_rows(log.sort("x", descending=True)) == [4, 0, 3, 2, 1]
    assert get_rows(log[::-1].top(2, "-x").where("x < 9")) == [2, 3]


def test_query_reads_only_named_columns(monkeypatch):
    requested_keys, read = set(), type(get_view(EVICT).log_index).read
    monkeypatch.setattr(
        type(get_view(EVICT).log_index), "read", lambda *a: requested_keys.update(a[2]) or read(*a)
    )
    EVICT.where("progress > 0.5")
    assert requested_keys == {"progress"}


@pytest.mark.parametrize("name", ["id", "index", "context", "file", "time", "inf", "a.weight"])
def test_feature_name_shadows_builtin_column(name):
    log = make_log({name: 100 + np.arange(5)})
    assert get_rows(log.where(f"{name} == 102")) == [2]
    assert get_rows(log.where(f"{name} in [101, 103]")) == [1, 3]
    assert get_rows(log.sort(f"-{name}").where("index_ < 2")) == [1, 0]


@pytest.mark.parametrize(
    ("query", "equivalent"),
    [
        ("time not in [1ms, 2s]", "not 0.001 <= time <= 2"),
        ("time NOT IN (1e-3s, 2)", "not 0.001 < time < 2"),
        ("time in [0.001, 2s]", "0.001 <= time <= 2"),
        ("time in [0.001, 2]", "0.001 <= time <= 2"),
        ("time in [1000µs, inf)", "time >= 0.001"),
        ("1000 * time in [1s, 1h)", "time >= 0.001"),
        ("[1ms, 2s)", "0.001 <= time < 2"),
        ("> 1ms", "time > 0.001"),
        ("index in [1, 3)", "1 <= index < 3"),
    ],
)
def test_interval_equals_chained_comparison(query, equivalent):
    log = tl.load(tl.sample("tfdbg"))
    assert 0 < len(log.where(equivalent)) < len(log)
    assert get_rows(log.where(query)) == get_rows(log.where(equivalent))


def test_unitless_time_bound_is_in_seconds():
    log = tl.load(tl.sample("tfdbg"))
    assert list(log.list_features(time="<1")) == list(log.list_features(time="<1s"))
    assert list(log.list_features(time="<1")) != list(log.list_features(time="<1us"))


FORMULAS = {
    "abs(x)": np.abs,
    "np.abs(-x)": np.abs,
    "x * 3": lambda x: x * x.dtype.type(3),
    "x + 0.1": lambda x: x + x.dtype.type(0.1),
    "0.7 - x / 3": lambda x: x.dtype.type(0.7) - x / x.dtype.type(3),
    "x * x + x": lambda x: x * x + x,
    "sqrt(abs(x))": lambda x: np.sqrt(np.abs(x)),
    "sum(x)": lambda x: x.sum(1, keepdims=True),
    "mean(x)": lambda x: x.mean(1, keepdims=True),
    "std(x)": lambda x: x.std(1, keepdims=True),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("formula", FORMULAS)
def test_floats_are_computed_in_feature_dtype(formula, dtype):
    x = np.random.default_rng(0).normal(size=(20, 30)).round(1).astype(dtype)
    log, values = make_log({"x": x}), FORMULAS[formula](x)
    for value in values[:5, 0]:
        for symbol, test in ("==", operator.eq), (">", operator.gt):
            actual = get_rows(log.where(f"any({formula} {symbol} {value!s})"))
            assert actual == np.flatnonzero(test(values, value).any(1)).tolist()


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("kind == 'relu'", [0, 4]),
        ("kind != 'relu'", [1, 3]),
        ("kind == ''", [3]),
        ("'é' in kind", [1]),
        ("'e' not in kind", [1, 3]),
        ("kind in ['', 'résumé']", [1, 3]),
        ("kind == other", [0]),
        ("kind > other", [1, 4]),
        ("missing(kind)", [2]),
        ("len(kind) == 4", [0, 4]),
        ("other == context", [2]),
    ],
)
def test_text_features_compare_and_sort(query, expected):
    log = make_log({"x": range(5)}, contexts=[("conv", 3), ("f", 2)])
    log = log.with_column("kind", ["relu", "résumé", None, "", "relu"])
    log = log.with_column("other", ["relu", "norm", "conv", "conv", "conv"])
    assert get_rows(log.where(query)) == expected
    assert get_rows(log.sort("kind")) == [3, 0, 4, 1, 2]
    with pytest.raises(tl.UsageError, match="is text"):
        log.where("kind > 3")


@pytest.mark.parametrize(
    "query", ["1if id else 0", "1in [1]", r"'\d\777' in context", "f'{1or 2}'"]
)
def test_query_neither_emits_nor_filters_warnings(query, monkeypatch, recwarn):
    with monkeypatch.context() as patch, suppress(tl.UsageError):
        patch.setattr(warnings, "catch_warnings", None)
        INLINE.where(query)
    assert not recwarn.list


@pytest.mark.parametrize(
    ("query", "hint"),
    [
        ("x => 0.5", "Did you mean >=?"),
        ("x >> 0.5", "Did you mean >?"),
        ("(x > 0.5", "never closed."),
        ("dense/kernel:0 > 1", "`dense/kernel:0`."),
        ("x > a/b", "`a/b`."),
    ],
)
def test_syntax_error_suggests_correction(query, hint):
    with pytest.raises(tl.TensorLogError) as error:
        make_log({"x": [1], "dense/kernel:0": [1], "a/b": [1]}).where(query)
    assert hint in str(error.value) and ("backticks" in str(error.value)) == ("`" in hint)
