"""Vocabularies equal NumPy's quantiles, and are checked against logs."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import tensorlog_nb as tl

from ..logs import load_without_warnings, make_log
from ..tools import get_html_text, run_tensorlog

EVICT = load_without_warnings("evict-scored")


def compute_expected_edges(values, buckets=1000):
    return np.quantile(values[np.isfinite(values)], np.linspace(0, 1, buckets)).tolist()


@pytest.mark.parametrize("name", ["evict-scored", "inline", "priority", "evict-trace"])
def test_bucket_files_contain_numpy_quantiles(name, tmp_path):
    log = load_without_warnings(name)
    log.vocab().save(tmp_path)
    for path in tmp_path.iterdir():
        assert list(map(float, path.read_text().splitlines())) == compute_expected_edges(
            log[path.stem].array
        )
    excluded_names = {
        "mask",
        "nr_urgent",
        "is_hint",
        "is_local",
        "is_free",
        "max_stage",
        "min_stage",
    }
    assert {path.stem for path in tmp_path.iterdir()} == set(log.features) - excluded_names


@given(
    st.sampled_from(["f4", "f8", "i8", "u2"]).flatmap(
        lambda kind: arrays(
            kind,
            st.integers(1, 300),
            elements={"min_value": 0, "max_value": 60_000},
            fill=st.nothing(),
        )
    ),
    st.integers(2, 200),
    st.booleans(),
)
def test_edges_are_exact_with_small_key_limit(values, buckets, unique):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tensorlog_nb.stats.value_counts.MAX_KEYS", 8)
        patch.setattr("tensorlog_nb.stats.distinct.MAX_SORT_LENGTH", 16)
        edges = make_log({"x": values}).vocab(buckets, unique=unique)["x"]
    assert edges.tolist() == compute_expected_edges(
        np.unique(values) if unique else values, buckets
    )


def test_edge_count_can_exceed_key_limit():
    values = np.random.default_rng(0).standard_normal((300, 1000))
    assert make_log({"x": values}).vocab(20_000)["x"].tolist() == compute_expected_edges(
        values, 20_000
    )


def test_masked_cells_can_be_excluded():
    legal_values = EVICT["liverange_size"].array[EVICT["mask"].array != 0]
    assert EVICT.vocab(skip_masked=True)["liverange_size"].tolist() == compute_expected_edges(
        legal_values
    )


def test_extremes_do_not_overflow_and_non_finite_feature_is_reported():
    log = make_log(
        {"i": np.int8([-128, 127]), "f": np.float32([-3e38, 3e38]), "n": [np.nan, np.inf]}
    )
    vocabulary = log.vocab(3)
    assert (vocabulary["i"][1], vocabulary["f"][1], list(vocabulary)) == (-0.5, 0, ["i", "f"])
    assert "1 feature without a finite value. n" in get_html_text(vocabulary)


def test_feature_name_cannot_escape_directory(tmp_path):
    log = make_log({"../up/x:0": [1, 2]})
    log.vocab(2).save(tmp_path / "v")
    assert [p.name for p in tmp_path.rglob("*.buckets")] == ["..%2Fup%2Fx:0.buckets"]
    assert log.check_vocab(tmp_path / "v").missing == []


def test_check_vocab_counts_outliers_and_missing_features(tmp_path):
    (tmp_path / "x.buckets").write_bytes(b"0.1\r\n0.1\r\nnan\r\n5\r\n")
    (tmp_path / "old.buckets").write_text("1\n")
    log = make_log({"x": np.float32([0, 0.1, 5, 6, np.inf, np.nan]), "y": range(6)})
    fit = log.check_vocab(tmp_path)
    assert (fit.features, fit.missing, fit.unused) == ([("x", 4, 2, 6, 1, 2, 1)], ["y"], ["old"])
    assert "3 values out of range" in get_html_text(fit)
    (tmp_path / "y.buckets").write_text("one\n")
    with pytest.raises(tl.TensorLogError, match="one number per line"):
        log.check_vocab(tmp_path)


def test_vocab_command_saves_and_checks(tmp_path):
    process = run_tensorlog("vocab", tl.sample("inline"), "-o", tmp_path, "--buckets", "9")
    assert (
        "Saved in" in process.stdout
        and len((tmp_path / "threshold.buckets").read_text().split()) == 9
    )
    fit = json.loads(
        run_tensorlog("vocab", tl.sample("inline"), "--against", tmp_path, "--json").stdout
    )
    assert not fit["missing"] and not any(f["below"] or f["above"] for f in fit["features"])


def test_integers_are_checked_exactly(tmp_path):
    (tmp_path / "x.buckets").write_text(f"0\n{2**53}\n")
    assert make_log({"x": [2**53, 2**53 + 1]}).check_vocab(tmp_path).features[0].above == 1


@pytest.mark.parametrize(("text", "reason"), [("", "is empty"), ("5\n1\n3\n", "not sorted")])
def test_invalid_bucket_file_raises(text, reason, tmp_path):
    (tmp_path / "progress.buckets").write_text(text)
    with pytest.raises(tl.TensorLogError, match=reason):
        EVICT.check_vocab(tmp_path)


def test_unsaved_vocabulary_can_be_checked():
    assert "is incomplete" in get_html_text(EVICT.check_vocab(EVICT.vocab(features="progress")))


def test_save_removes_stale_bucket_files(tmp_path):
    def read_last_edges():
        return {path.name: path.read_text().split()[-1] for path in tmp_path.iterdir()}

    (tmp_path / "notes.txt").write_text("mine")
    make_log({"x": [1], "y": [2], "z": [3]}).vocab(2).save(tmp_path)
    new_log = make_log({"x": [4], "y": [np.nan]})
    new_log.vocab(2, features="y").save(tmp_path)
    assert read_last_edges() == {"notes.txt": "mine", "x.buckets": "1.0", "z.buckets": "3.0"}
    new_log.vocab(2).save(tmp_path)
    assert read_last_edges() == {"notes.txt": "mine", "x.buckets": "4.0"}


def test_only_trained_features_can_be_missing(tmp_path):
    log = load_without_warnings("inline")
    log.vocab(2).save(tmp_path)
    # ml-compiler-opt ships a file for every feature of the inliner but these.
    for name in (
        "inlining_default",
        "switch_default_dest_penalty",
        "is_callee_avail_external",
        "is_caller_avail_external",
    ):
        (tmp_path / f"{name}.buckets").unlink()
    assert run_tensorlog("vocab", tl.sample("inline"), "--against", tmp_path).returncode == 0
    (tmp_path / "threshold.buckets").unlink()
    assert log.check_vocab(tmp_path).missing == ["threshold"]


@pytest.mark.parametrize("features", [3, [3], 2.5, [None]])
def test_features_argument_must_contain_names(features):
    with pytest.raises(tl.TensorLogError, match="name or a list of names"):
        EVICT.vocab(features=features)


def test_fit_display_redacts_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    log = tl.load(tl.sample("inline"))
    log.vocab(3).save(tmp_path / "vocab")
    assert "~/vocab" in repr(log.check_vocab(tmp_path / "vocab"))


def test_fit_display_lists_affected_features_first():
    vocabulary = make_log({"inside": [0, 9], "outside": [0, 1]}).vocab(2)
    text = get_html_text(make_log({"inside": [1, 2], "outside": [1, 5]}).check_vocab(vocabulary))
    assert text.index("outside") < text.index("inside")
