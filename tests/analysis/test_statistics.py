import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tensorlog_nb as tl
from tensorlog_nb.stats.value_counts import ValueCounts, count_distinct_values

from ..logs import (
    EDGE_CASES,
    SAMPLES,
    encode_line,
    encode_log,
    load_without_warnings,
    make_log,
    make_spec,
    repeat_log_bytes,
)
from ..tools import get_html_text

EVICT = load_without_warnings("evict-scored")
COSTS = [547, 548, 1026, 612, 408, 788]


def make_log_with_actions():
    columns = load_without_warnings("inline").to_numpy()
    return make_log(columns | {"inlining_decision": (columns["cost_estimate"] < 100).astype(int)})


def test_eviction_statistics_exclude_masked_cells_and_placeholders():
    legal_values = np.asarray(EVICT["liverange_size"], float)[np.asarray(EVICT["mask"]) == 1]
    statistics = EVICT.describe()
    expected = [
        legal_values.size,
        0,
        0,
        legal_values.mean(),
        legal_values.std(),
        *np.quantile(legal_values, np.arange(5) / 4),
    ]
    assert list(statistics["liverange_size"].values()) == pytest.approx(expected)
    assert (statistics["reward"]["count"], statistics["reward"]["mean"]) == (6, np.mean(COSTS))
    assert "mask is 0 are excluded" in get_html_text(
        statistics
    ) and "mask is 0 are excluded" in get_html_text(EVICT)
    assert "408 … 1026 final cost of each context; lower is better" in get_html_text(EVICT)
    assert "Chose 32 , evicting nobody 15 legal candidates of 33" in get_html_text(EVICT[12])


def test_unfinished_function_has_no_cost():
    partial = make_log(
        EVICT[:60].to_numpy(), scores=EVICT.scores[:60], contexts=[("a", 46), ("b", 14)]
    )
    for log in EVICT[:60], partial:
        assert log.describe_contexts().scores.tolist() == [547, None]


def test_delta_size_sentinel_is_excluded():
    names = ["callee_users", "callsite_height", "cost_estimate"]
    data = encode_line(features=list(map(make_spec, names)), score=make_spec("delta_size"))
    for index, size in enumerate([-4, 2**31 - 1, 10]):
        data += encode_line(observation=index) + np.ones(3, int).tobytes() + b"\n"
        data += encode_line(outcome=index) + np.int64(size).tobytes() + b"\n"
    log = load_without_warnings(data)
    assert "-4 … 10" in get_html_text(log) and log.describe_contexts().scores.tolist() == [6]


@given(
    arrays.arrays(
        st.sampled_from(["f4", "f8", "i1", "i4", "u2"]), st.integers(1, 300), fill=st.nothing()
    ),
    st.lists(st.floats(0, 1), min_size=1, max_size=3, unique_by=lambda level: f"{100 * level:g}"),
)
def test_quantiles_equal_numpy_with_small_key_limit(values, levels):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tensorlog_nb.stats.value_counts.MAX_KEYS", 32)
        statistics = list(make_log({"x": values}).describe(levels)["x"].values())[6:-1]
    finite = values[np.isfinite(values)].astype(np.longdouble)
    expected = np.quantile(finite, levels).astype(float) if finite.size else [None] * len(levels)
    assert statistics == pytest.approx(expected, abs=1e-12 * float(np.abs(finite).max(initial=0)))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("kind", ["normal", "narrow", "half zeros", "tiny", "any bits"])
def test_float_value_counts_equal_counts_of_distinct_values(dtype, kind, monkeypatch):
    monkeypatch.setattr("tensorlog_nb.stats.value_counts.MAX_KEYS", 64)
    generator = np.random.default_rng(0)
    normal = generator.standard_normal(5000).astype(dtype)
    values = {
        "normal": normal,
        "narrow": 1 + normal / 64,
        "half zeros": normal * (generator.random(5000) < 0.5),
        "tiny": normal * np.finfo(dtype).tiny,
        "any bits": np.frombuffer(generator.bytes(normal.nbytes), dtype),
    }[kind].copy()
    values[:5] = np.nan, np.inf, -np.inf, -0.0, -np.finfo(dtype).smallest_subnormal
    actual = ValueCounts.from_floats(values)
    expected = ValueCounts.from_distinct(
        *np.unique(values[np.isfinite(values)], return_counts=True)
    )
    assert actual.dropped_bits == expected.dropped_bits > 0
    assert np.array_equal(actual[:2], expected[:2])


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8", "u2"])
def test_summary_is_exact_when_value_counts_overflow(dtype, monkeypatch):
    monkeypatch.setattr("tensorlog_nb.stats.value_counts.MAX_KEYS", 32)
    monkeypatch.setattr("tensorlog_nb.stats.cells.TASK_ELEMENTS", 20)
    values = np.concatenate([np.arange(40) % 3, np.arange(100) * 7, np.zeros(40)]).astype(dtype)
    non_finite = np.array([np.nan, np.inf] if "f" in dtype else [], dtype)
    statistics = make_log({"x": np.concatenate([non_finite, values, non_finite])}).describe([0.5])[
        "x"
    ]
    expected = [
        len(non_finite),
        len(non_finite),
        values.mean(),
        values.std(),
        0,
        np.median(values),
        693,
    ]
    assert list(statistics.values()) == pytest.approx([180 + 2 * len(non_finite), *expected])


def test_float16_values_with_infinities_are_counted_in_order():
    values = np.sort(np.random.default_rng(0).standard_normal(100_000)).astype(np.float16)
    values[:10_000], values[-10_000:] = -np.inf, np.inf
    expected = np.unique(values.astype(np.float32), return_counts=True)
    assert np.array_equal(count_distinct_values(values), expected)


def test_describe_preserves_int64_values():
    description = make_log({"x": 2**62 + np.arange(5), "y": np.arange(5.0)}).describe()
    assert description["x"]["50%"] == description.to_pandas().loc["x", "50%"] == 2**62 + 2


def test_statistics_merge_across_chunks(tmp_path):
    (path := tmp_path / "large.log").write_bytes(repeat_log_bytes("evict-scored", 40 << 20))
    large_log = tl.load(path)
    copies = len(large_log) // len(EVICT)
    description = large_log.describe([0.5])
    for name, statistics in EVICT.describe([0.5]).items():
        scaled_counts = {key: statistics[key] * copies for key in ("count", "nan")}
        assert description[name] == pytest.approx(statistics | scaled_counts)
    assert large_log.describe_contexts().scores.compressed().tolist() == COSTS * copies
    assert dict(large_log.rank_features()) == pytest.approx(dict(EVICT.rank_features()))
    assert large_log[::-1].where("score > 0").scores.tolist() == COSTS[::-1] * copies


def test_context_balance_and_agreement_match_numpy():
    log = make_log_with_actions()
    decisions, default = np.ravel(log["inlining_decision"]), np.ravel(log["inlining_default"])
    assert log.describe_contexts().to_records()[0]["inlined"] == decisions.mean()
    agreement = log.agreement()
    assert agreement.rate == pytest.approx((decisions == default).mean())
    assert list(agreement.disagreements) == list(log[decisions != default]) != []
    with pytest.raises(tl.TensorLogError, match="with_roles"):
        load_without_warnings("inline").agreement()


def test_ranking_equals_rank_biserial_correlation():
    log = make_log_with_actions()
    decisions, height = np.ravel(log["inlining_decision"]) == 1, np.ravel(log["callsite_height"])
    ranking = log.rank_features()
    assert dict(ranking[:3])["cost_estimate"] == pytest.approx(-1)
    expected = np.sign(np.subtract.outer(height[decisions], height[~decisions])).mean()
    assert dict(ranking)["callsite_height"] == pytest.approx(expected)


MIXED = encode_log({"x": [[1, 2]]}, scores=[1]) + encode_log({"x": [[3, 4, 5]], "y": [np.nan]})


@pytest.mark.parametrize(
    "source", [*SAMPLES, *EDGE_CASES, MIXED], ids=lambda source: str(source)[:20]
)
def test_every_analysis_renders_for_every_log_and_view(source):
    full_log = load_without_warnings(source)
    for log in full_log, full_log[:0], full_log[::-2]:
        log = log.with_roles(action=[*log.features, None][0])
        results = [
            log,
            log.check(),
            log.describe(),
            log.contexts,
            tl.compare(log, full_log),
            *log[:1],
        ]
        for result in results:
            assert all(result._repr_mimebundle_().values())
        assert len(log.to_pandas()) == len(log.to_arrow()) == len(log.where("id >= 0")) == len(log)


@pytest.mark.parametrize("name", ["_ZGVbN4v_sinf", "_Read", "?", "_ZGTt"])
def test_invalid_mangled_name_is_shown_unchanged(name):
    assert name in get_html_text(make_log({"x": [1]}, contexts=[(name, 1)]).contexts)
