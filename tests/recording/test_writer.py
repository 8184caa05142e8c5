"""Logs written from Python, and read while they grow."""

import contextlib
import gzip
import itertools
import lzma
import resource
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from playwright.sync_api import expect

import tensorlog_nb as tl
from benchmarks import baseline
from tensorlog_nb.storage.content import FileContent

from ..logs import get_log_content, get_log_path, load_without_warnings, repeat_log_bytes
from ..tools import get_html_text


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.log"


def test_observations_round_trip_before_and_after_close(tmp_path):
    with tl.Writer(path := tmp_path / "a.log") as writer:
        for name in "empty", "f":
            writer.context(name)
        writer.observe({"w": np.eye(2, dtype="f2"), "n": 2**63 - 1, "on": True})
        assert len(tl.load(path, strict=True)) == 1
        writer.observe({"n": 3.0, "w": np.arange(4).reshape(2, 2).T, "on": False}, score=0.1)
    log = tl.load(path)
    assert log["w"][1].tolist() == [[0, 2], [1, 3]] and log["n"].tolist() == [[2**63 - 1], [3]]
    assert log.scores.tolist() == [None, 0.1] and log.contexts.names == ["empty", "f"]
    assert baseline.read(path)["features"]["on"].tolist() == [[1], [0]]


@pytest.mark.parametrize(
    "tensors", [{"x": "a"}, {"x": 1, "y": 1j}, {"x": 2**64}, np.ones(2), [1, 2]]
)
def test_unsupported_value_raises_before_any_write(path, tensors):
    with tl.Writer(path) as writer:
        writer.observe({"x": 1})
        original_bytes = path.read_bytes()
        with pytest.raises(tl.UsageError):
            writer.observe(tensors, score=1)
        assert path.read_bytes() == original_bytes


@pytest.mark.parametrize(
    "scores", [[np.int64(3), 0.5], [np.float32(0.25), 0.1, None, 2], [2**60 + 1, 1]]
)
def test_score_stays_exact_when_its_dtype_changes(path, scores):
    with tl.Writer(path) as writer:
        for score in scores:
            writer.observe({"x": 1}, score=score)
    assert tl.load(path, strict=True).scores.tolist() == scores


def test_names_shapes_and_dtypes_vary_within_one_context(path):
    with tl.Writer(path) as writer:
        writer.context("epoch")
        writer.observe({"lr": 0, "x": np.ones((2, 3)), "fc": {"pair": (np.ones(2), None)}})
        writer.observe({"lr": 0.001, "x": np.ones((1, 3)), "fc": {"pair": (None, np.ones(1))}})
        writer.observe({"lr": 1}, score=2)
    log = tl.load(path, strict=True)
    assert log.contexts.names == ["epoch"] and [step.id for step in log] == [0, 1, 2]
    assert log["lr"].ravel().tolist() == [0, 0.001, 1] and log.scores.tolist() == [None, None, 2]
    assert [list(step)[2:] for step in log] == [["fc.pair.0"], ["fc.pair.1"], []]
    assert log[1]["x"].shape == (1, 3) and all(step.location for step in log)
    assert not log.check().serious and "a.log · recorded by tl.Writer" in repr(log)


def test_original_dtypes_and_axis_names_are_recorded(path):
    values = np.ones((1, 2), ml_dtypes.bfloat16)
    with tl.Writer(path) as writer:
        writer.observe({"a": tl.tensor(values, dims=["batch", "unit"]), "b": values})
        writer.observe({"a": values, "b": np.full((1, 2), 0.1, "f4")})
        assert baseline.read(path)["features"]["b"].shape == (2, 1, 2)
        writer.observe({"c": True})
    infos = tl.load(path).metadata.features
    assert infos["a"] == tl.FeatureInfo("bfloat16", ("batch", "unit"))
    assert [infos[name].original_type for name in "bc"] == ["", "bool"]


def test_large_tensor_in_one_step_uses_no_memory_in_other_steps(path):
    with tl.Writer(path, trail=False) as writer:
        for step in range(500):
            writer.observe({"step": step, "weights": np.ones(1 << 17) if step == 7 else None})
    tracemalloc.start()
    repr(tl.load(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 << 20


def test_writer_overwrites_only_a_log(path):
    path.write_text("INFO epoch 1\n", encoding="utf-8")
    with pytest.raises(tl.WriteError, match="not a tensor log"):
        tl.Writer(path)
    assert path.read_text(encoding="utf-8") == "INFO epoch 1\n"
    with pytest.raises(tl.UsageError, match="convert"):
        tl.Writer(path.with_suffix(".parquet"))


@pytest.mark.parametrize("name", ["a.log", "a.log.gz"])
def test_older_writer_cannot_modify_a_newer_log(tmp_path, name):
    old_writer = tl.Writer(path := tmp_path / name)
    old_writer.observe({"x": 1.0})
    with tl.Writer(path) as new_writer:
        new_writer.observe({"x": 2.0})
    with pytest.raises(tl.WriteError, match="replaced"):
        old_writer.observe({"x": 1.0}, score=1)
    old_writer.close()
    assert tl.load(path)["x"].tolist() == [[2]] and tl.load(path)[0].location


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("xz", lzma)])
@pytest.mark.parametrize("is_closed", [True, False])
def test_compression_suffix_compresses_on_close(tmp_path, suffix, module, is_closed):
    writer = tl.Writer(path := tmp_path / f"a.log.{suffix}")
    writer.observe({"x": np.zeros(1000)})
    live_log = tl.load(path, strict=True)
    writer.observe({"x": np.ones(1000)}, score=1)
    if is_closed:
        writer.close()
    del writer
    assert len(module.decompress(path.read_bytes())) > 10 * path.stat().st_size
    assert len(live_log.refresh()) == 2 and all(step.location for step in tl.load(path))


def test_writer_continues_after_a_full_disk(path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with tl.Writer(path) as writer:
        writer.observe({"x": np.zeros(128)})
        resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 500, limits[1]))
        try:
            with pytest.raises(tl.WriteError):
                writer.observe({"y": np.ones(128)})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        writer.observe({"y": np.full(128, 2.0)})
    log = tl.load(path, strict=True)
    assert [step.id for step in log] == [0, 1] and log[1]["y"][0] == 2 and log[1].location


@pytest.mark.parametrize("earlier_count", [0, 1])
def test_writer_continues_after_an_interrupt_at_any_line(path, earlier_count):
    def interrupt(frame, event, _):
        nonlocal remaining_line_count
        if event == "line" and frame.f_code.co_filename.endswith(("appending.py", "writer.py")):
            remaining_line_count -= 1
            if remaining_line_count == 0:
                raise KeyboardInterrupt
        return interrupt

    for line_count in itertools.count(1):
        remaining_line_count, tracer = line_count, sys.gettrace()
        with tl.Writer(path) as writer:
            for _ in range(earlier_count):
                writer.observe({"x": 0})
            with contextlib.suppress(KeyboardInterrupt):
                sys.settrace(interrupt)
                writer.observe({"x": 1, "y": 1})
            sys.settrace(tracer)
            writer.observe({"x": 2})
        log = tl.load(path, strict=True)
        assert [step.id for step in log] == list(range(len(log))) and log[-1]["x"] == 2
        assert len({step.location for step in log} - {None}) == len(log)
        assert len(log.contexts) == 1
        if remaining_line_count > 0:
            break
    assert line_count > 50


def test_open_log_is_not_reported_as_truncated(path):
    with tl.Writer(path) as writer:
        writer.observe({"x": np.ones(9)})
        with path.open("ab") as file:
            file.write(b'{"observation":1}\n...')
        assert "still being written" in get_html_text(tl.load(path, strict=True))
    assert load_without_warnings(path).problems


@pytest.mark.parametrize("magic", ["%%time\n", "\n%%time\n\n"])
def test_locations_are_correct_under_the_time_magic(shell, path, magic):
    shell.user_ns["writer"] = writer = tl.Writer(path)
    body = "def step():\n    writer.observe({'x': 1})\nwriter.observe({'x': 0})\nstep()"
    cell = f"In[{shell.execution_count}]"
    for code in magic + body, "%%time\n1", "step()", "pass\n%time writer.observe({'x': 2})":
        shell.run_cell(code, store_history=True).raise_error()
    writer.close()
    log, line_offset = tl.load(path), magic.count("\n")
    assert [step.location[:2] for step in log[:3]] == [
        (cell, line_offset + line) for line in (3, 2, 2)
    ]
    assert log[3].location.line == 2 and "def step" in repr(log.source(cell))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["empty-contexts", "repeated-context", "second-header"])
def test_refresh_matches_load_at_every_byte(tmp_path, name):
    data = get_log_path(name).read_bytes()
    with (path := tmp_path / "a.log").open("wb", 0) as file:
        log = tl.load(path)
        for size in range(1, len(data) + 1):
            file.write(data[size - 1 : size])
            assert get_log_content(log.refresh()) == get_log_content(
                load_without_warnings(data[:size])
            )
    assert not log.problems


def test_refresh_reads_only_the_appended_bytes(tmp_path, monkeypatch):
    data, sizes, read = repeat_log_bytes("evict-scored", 40 << 20), [], FileContent.read
    (path := tmp_path / "a.log").write_bytes(data[:-50_000])
    log = load_without_warnings(path)
    earlier_slice = log[:]
    with path.open("ab") as file:
        file.write(data[-50_000:])
    monkeypatch.setattr(
        FileContent, "read", lambda *a: sizes.append(len(chunk := read(*a))) or chunk
    )
    assert len(earlier_slice) < len(log.refresh()) and sum(sizes) < 10 << 20
    assert get_log_content(log) == get_log_content(load_without_warnings(data))
    path.write_bytes(repeat_log_bytes("inline", 50 << 20))
    assert get_log_content(log.refresh()) == get_log_content(tl.load(path))


@pytest.mark.slow
def test_browser_follows_a_growing_log(lab):
    start = "import tensorlog_nb as tl\nwriter = tl.Writer('growing.log')\n"
    start += "tl.load('growing.log').browse(follow=True)"
    with lab.run_cells(start) as notebook:
        browser = notebook.get_output(0).locator(".tl-application")
        expect(browser).to_contain_text("No observations", timeout=20_000)
        for count in 3, 6:
            notebook.evaluate("for x in range(3): writer.observe({'x': x})")
            expect(browser).to_contain_text(f"Observation {count - 1} of {count}")
