"""Loading many files as one log."""

import gc
import gzip
import json
import lzma
import os
import shutil
import subprocess
import sys

import numpy as np
import pyarrow.dataset
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorlog_nb as tl
from tensorlog_nb.core.view import get_view
from tensorlog_nb.storage.content import Spool

from ..logs import (
    DATA,
    DUMPS,
    EDGE_CASES,
    encode_log,
    get_log_content,
    get_log_path,
    load_without_warnings,
    make_log,
    repeat_log_bytes,
)
from ..tools import get_html_text, run_tensorlog
from ..widgets.drivers import get_control

INLINE, EVICT = get_log_path("inline").read_bytes(), get_log_path("evict-scored").read_bytes()


def write_files(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def encode_module(*scores, names="fgh"):
    contexts = [(name, 1) for name in names[: len(scores)]]
    return encode_log({"x": range(len(scores))}, scores=scores, contexts=contexts)


@pytest.fixture
def corpus_directory(tmp_path):
    """The temporary directories that ml-compiler-opt leaves."""
    files = {
        "tmpa/tmp10/log": INLINE,
        "tmpa/tmp9/log": gzip.compress(INLINE),
        "tmpb/tmp1/log": INLINE[:9000],
    }
    files |= {"tmpa/tmp9/native": b"\x7fELF" + bytes(99), "tmpb/empty": b"", "notes": b"\n"}
    files |= {".git/log": INLINE, "sources.tar.gz": gzip.compress(b"text")}
    return write_files(tmp_path / "kept", files)


def test_logs_are_detected_by_content_and_errors_are_isolated(corpus_directory):
    with pytest.warns(tl.TensorLogWarning, match="tmpb/tmp1/log, byte"):
        log = tl.load(corpus_directory)
    assert log.files.names == ["tmpa/tmp9/log", "tmpa/tmp10/log", "tmpb/tmp1/log"]
    assert log.files.lengths.tolist() == [65, 65, 18]
    assert [log[index].file for index in (64, 65)] == [
        str(corpus_directory / n) for n in log.files.names[:2]
    ]
    assert get_log_content(log.files["tmpa/tmp9/log"]) == get_log_content(
        load_without_warnings("inline")
    )
    assert "3 files" in get_html_text(log) and "Ignored 4 files" in get_html_text(log)
    assert "tmpa/tmp10/log" in get_html_text(log[70])
    with pytest.raises(tl.TruncatedLogError):
        tl.load(corpus_directory, strict=True)


def test_glob_list_and_directory_agree(corpus_directory):
    complete = load_without_warnings(corpus_directory)
    for source in (
        corpus_directory / "tmp*/tmp*/log",
        corpus_directory / "**",
        corpus_directory / "tmp?",
        (corpus_directory / "tmpa", corpus_directory / "tmpb"),
    ):
        log = load_without_warnings(source)
        assert (log.files.names, get_log_content(log)) == (
            complete.files.names,
            get_log_content(complete),
        )
    assert len(tl.load(corpus_directory.glob("tmpa/*/log"))) == 130


def test_files_are_sorted_naturally_by_directory(tmp_path):
    names = ["a01/y", "a01/z", "a1/x", "a1/z", "a2", "a10/x", "a/x", "a.log", "b/2/x", "b/10"]
    root = write_files(tmp_path / "logs", dict.fromkeys(names, INLINE))
    assert tl.load(root).files.names == tl.load(root / "**").files.names == names
    (root / "a3").symlink_to(write_files(tmp_path / "elsewhere", {"x": INLINE}))
    assert tl.load(root).files.names == [*names[:5], "a3/x", *names[5:]]


def test_explicit_non_log_is_a_problem(corpus_directory):
    log = load_without_warnings(
        [
            corpus_directory / "tmpa/tmp9/native",
            corpus_directory / "gone",
            corpus_directory / "tmpa/tmp10/log",
        ]
    )
    assert len(log) == 65 and "object file" in log.problems[0].cause and len(log.problems) == 2
    with pytest.raises(tl.TensorLogError, match=r"contains no log\. It has 1 other file"):
        tl.load(corpus_directory / "*.gz")


def test_symlinks_do_not_duplicate_logs(corpus_directory, tmp_path):
    (corpus_directory / "latest").symlink_to(corpus_directory / "tmpa")
    (corpus_directory / "tmpa/up").symlink_to(tmp_path)
    (corpus_directory / "more").symlink_to(write_files(tmp_path / "elsewhere", {"log": INLINE}))
    (tmp_path / "elsewhere/again").symlink_to(tmp_path / "elsewhere")
    os.mkfifo(corpus_directory / "pipe")
    assert load_without_warnings(corpus_directory).files.lengths.tolist() == [65, 65, 65, 18]


LOG_VARIANTS = [get_log_path(name).read_bytes() for name in EDGE_CASES if name != "zero-bytes"]
LOG_VARIANTS += [
    INLINE,
    encode_module(1, None),
    encode_module(None),
    encode_module(2).replace(b'{"context":"f"}\n', b""),
]


@given(
    st.lists(
        st.tuples(st.sampled_from(LOG_VARIANTS), st.integers(0, 40), st.integers(1, 3)),
        min_size=1,
        max_size=6,
    )
)
@pytest.mark.slow
def test_corpus_file_equals_separately_loaded_file(tmp_path_factory, choices):
    contents = [
        data[: len(data) - removed_bytes * (removed_bytes % 2)]
        for data, removed_bytes, times in choices
        for _ in range(times)
    ]
    root = write_files(
        tmp_path_factory.mktemp("corpus"), {str(index): d for index, d in enumerate(contents)}
    )
    log = load_without_warnings(root)
    single_file_result = [
        load_without_warnings(root / str(index)) for index in range(len(contents))
    ]
    assert log.problems == [problem for item in single_file_result for problem in item.problems]
    for part, item in zip(log.files, single_file_result, strict=True):
        assert [(c.name, len(c)) for c in part.contexts] == get_log_content(item)["contexts"]
        assert [get_step_values(step) for step in part] == [get_step_values(step) for step in item]


def get_step_values(step):
    return step.id, [
        np.ravel(item).tobytes() for item in (*step.values(), step.score) if item is not None
    ]


def test_formats_and_advisors_mix(tmp_path):
    files = {"evict": EVICT, "inline": INLINE, "stream": tl.sample("bridge").read_bytes()}
    shutil.copytree(DUMPS["eager"], write_files(tmp_path, files) / "dump")
    log = tl.load(tmp_path)
    assert log.files.names == ["dump", "evict", "inline", "stream"]
    assert "several advisors are mixed" in get_html_text(log)
    for name in "evict", "inline":
        single_file_result = tl.load(tmp_path / name).describe()
        assert (
            log.files[name].describe()["liverange_size" if name == "evict" else "threshold"]
            in single_file_result.values()
        )
    assert (
        log.describe()["liverange_size"]
        == load_without_warnings("evict-scored").describe()["liverange_size"]
    )


def test_queries_and_exports_have_file_column(corpus_directory, tmp_path):
    log = load_without_warnings(corpus_directory)
    assert (
        len(log.where('"tmpa" in file')) == 130 and len(log.where('file == "tmpb/tmp1/log"')) == 18
    )
    assert not len(log.where('"kept" in file')) and len(log.where(f"file == {log[0].file!r}")) == 65
    assert log[60:70].files.names == log.files.names[:2]
    assert log.to_pandas()["file"].value_counts()["tmpb/tmp1/log"] == 18
    for by in "size", "file":
        log.save(tmp_path / by, partition=by)
        table = pyarrow.dataset.dataset(tmp_path / by, partitioning="hive").to_table().sort_by("id")
        assert set(table["file"].to_pylist()) == set(log.files.names) and len(table) == len(log)
    with pytest.raises(tl.TensorLogError, match="not an empty directory"):
        log.save(corpus_directory, partition="size")


def test_placeholder_at_truncated_end_is_not_a_cost(tmp_path):
    columns = {"li_size": [1, 2, 3], "stage": [0, 0, 0], "weight": [1.0, 1, 1]}
    complete = encode_log(columns, scores=[0, 0, 7])
    log = load_without_warnings(write_files(tmp_path, {"a": complete[:-30], "b": complete}))
    assert log.describe_contexts().scores.tolist() == [None, 7]


def test_corpora_align_by_module_and_display_total_first(tmp_path):
    a = write_files(
        tmp_path / "a",
        {
            "big": encode_module(1000, 10),
            "tiny": encode_module(1),
            "gone": encode_module(5, names="p"),
        },
    )
    b = write_files(
        tmp_path / "b",
        {
            "big.gz": gzip.compress(encode_module(900, 10)),
            "tiny": encode_module(3),
            "a": encode_module(7, names="q"),
        },
    )
    comparison = tl.compare(tl.load(a).with_roles(better="lower"), b)
    assert (comparison.total_change, comparison.wins, comparison.ties, comparison.losses) == (
        -98,
        1,
        1,
        1,
    )
    assert (comparison.scored[0].file, comparison.only_in_a, comparison.only_in_b) == (
        "tiny",
        ["p"],
        ["q"],
    )
    assert get_html_text(comparison).index("-98") < get_html_text(comparison).index("lower")
    assert (comparison.worst().total_change, comparison.worst(-1).b.files.names) == (2, ["big.gz"])


def test_modules_in_temporary_directories_align_by_functions(tmp_path):
    a = write_files(
        tmp_path / "a",
        {"tmp1/log": encode_module(1, 2), "tmp2/log": encode_module(3, 4, names="fz")},
    )
    b = write_files(
        tmp_path / "b",
        {"tmp3/log": encode_module(3, 5, names="fz"), "tmp4/log": encode_module(1, 2)},
    )
    for root in a, b:
        write_files(root, {"z": encode_module(9)})
    assert [(c.a, c.b) for c in tl.compare(a, b).contexts] == [
        (1, 1),
        (2, 2),
        (3, 3),
        (4, 5),
        (9, 9),
    ]
    unnamed_corpora = [
        write_files(tmp_path / name, {name: INLINE, name + "2": INLINE}) for name in "cd"
    ]
    assert len(tl.compare(*unnamed_corpora).contexts) == 2
    other = write_files(tmp_path / "e", {name: encode_log({"callee_users": [99]}) for name in "xy"})
    assert tl.compare(unnamed_corpora[0], other).only_in_a == ["c", "c2"]


def test_uncached_file_is_reread_and_verified(corpus_directory, monkeypatch):
    original_content = get_log_content(load_without_warnings(corpus_directory))
    monkeypatch.setattr("tensorlog_nb.storage.content.CACHE_BYTES", 0)
    log = load_without_warnings(corpus_directory)
    assert get_log_content(log) == original_content
    (corpus_directory / "tmpa/tmp10/log").write_bytes(INLINE[:-2] + b"x\n")
    with pytest.raises(tl.LogChangedError, match="tmp10/log: the file changed"):
        log.to_numpy()


def test_descriptor_count_is_bounded(tmp_path):
    large_data = lzma.compress(repeat_log_bytes("inline", 17 << 20), preset=0)
    write_files(
        tmp_path, {f"{index}": large_data if index < 24 else INLINE for index in range(400)}
    )
    code = """
import resource, sys, tensorlog_nb as tl, tensorlog_nb.runtime.threads as parallel
resource.setrlimit(resource.RLIMIT_NOFILE, (12 + 4 * parallel.WORKER_COUNT,) * 2)
log = tl.load(sys.argv[1], strict=True)
print(len(log.files), len(log.where("threshold == threshold")) == len(log))"""
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path]) == b"400 True\n"


def test_browser_selects_file(corpus_directory):
    browser = load_without_warnings(corpus_directory).browse()
    get_control(browser, "search").value = "TMPB"
    get_control(browser, "files").value = 2
    assert (
        browser.index == 130 and "tmpb/tmp1/log" in repr(browser) and "1 problem" in repr(browser)
    )


def test_files_command_lists_files(corpus_directory):
    process = run_tensorlog("files", corpus_directory, "--json")
    records = json.loads(process.stdout)
    assert [(r["observations"], bool(r["problem"])) for r in records] == [
        (65, False),
        (65, False),
        (18, True),
    ]
    assert process.returncode == 4


def test_symlinks_to_one_object_are_separate_logs(tmp_path):
    write_files(tmp_path, {".store/x": INLINE, "run1/log": INLINE})
    for name, target in {"a": ".store/x", "b": ".store/x", "latest": "run1", "gone": "x"}.items():
        (tmp_path / name).symlink_to(target)
    assert tl.load(tmp_path).files.names == ["a", "b", "run1/log"]
    assert "Ignored 1 file" in get_html_text(tl.load(tmp_path))
    assert tl.load(tmp_path / "*/log").files.names == ["run1/log"]


def test_compressed_files_have_bounded_blocks_and_spools(tmp_path):
    compressed_data = gzip.compress(repeat_log_bytes("inline", 700_000))
    log = load_without_warnings(
        write_files(
            tmp_path,
            {str(index): compressed_data[: -9 if index < 30 else None] for index in range(60)},
        )
    )
    gc.collect()
    spools = [
        item for item in gc.get_objects() if type(item) is Spool and str(tmp_path) in item.name
    ]
    assert (
        max(block.nbytes for block in get_view(log).log_index.blocks) < 6 << 20
        and len(spools) <= 10
    )


def test_truncated_shard_does_not_shift_alignment(tmp_path):
    make_log({"x": range(3)}, scores=[1, 10, 100], contexts=[("", 1)] * 3).save(
        tmp_path / "x.tfrecord"
    )
    shard = (tmp_path / "x.tfrecord").read_bytes()
    a = load_without_warnings(write_files(tmp_path / "a", {"0": shard, "1": shard}))
    comparison = tl.compare(
        a, load_without_warnings(write_files(tmp_path / "b", {"0": shard[:-5], "1": shard}))
    )
    assert (comparison.total_change, comparison.ties) == (0, 5)
    assert tl.compare(a, write_files(tmp_path / "c", {"all": shard * 2})).ties == 6


def test_small_traces_are_bundled_with_same_values(tmp_path):
    trace = (DATA / "inline-trace").read_bytes()
    files = {f"{n}/trace": trace * (n % 2 + 1) for n in range(6)} | {"6/trace": trace[:-9]}
    log = load_without_warnings(
        write_files(tmp_path, files | {f"{n}/native": b"\x7fELF" for n in range(7)})
    )
    assert log.files.lengths.tolist() == [65, 130] * 3 + [0] and len(log.problems) == 1
    assert get_log_content(log.files[3]) == get_log_content(load_without_warnings(trace * 2))
    assert len(get_view(log).log_index.blocks) <= 3
