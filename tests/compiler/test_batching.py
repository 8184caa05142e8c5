"""Compiles that share a process, checked against separate compiles from source."""

import shutil
from pathlib import Path

import pytest

import tensorlog_nb as tl
from tensorlog_nb.compiler.cache import CompileCache
from tensorlog_nb.compiler.replay import batching, measurement

from ..tools import require_program
from .replays import get_changes, invert_default, measure_plain_size, measure_size, write_file
from .replays import project_directory as project_directory

FLAGS = "-Oz -DSECRET=1 -c a.c -o a.o"


@pytest.fixture(autouse=True)
def _use_one_job_slot(monkeypatch):
    monkeypatch.setattr(measurement, "count_job_slots", lambda client: 1)


def write_compiler(compiler="clang-22", script=""):
    """Write ./cc, which appends its first argument to ./starts, and runs `script` afterwards."""
    command = f'{require_program(compiler)} "$@" || exit'
    write_file("cc", f'#!/bin/sh\necho "$1" >> starts\n{command}\n{script}\n')
    Path("cc").chmod(0o755)


def count_batches():
    return Path("starts").read_text().split().count("-cc1")


def measure_flips(command, log):
    """Return the size change of inverting each decision of a default log, from source."""
    tl.capture(command)
    size, changes = measure_size(), {}
    for index in range(len(log)):
        tl.capture(command, policy=lambda o, i=index: invert_default(o) == (o.id == i))
        changes[index] = measure_size() - size
    assert any(changes.values())
    return changes


@pytest.mark.parametrize(
    ("compiler", "flags", "batch_count"),
    [
        ("clang-22", "-g -ffunction-sections '-fdebug-compilation-dir=a $b \"c\"'", 1),
        ("clang-22", "--target=armv7m-none-eabi", 1),
        ("clang-22", "--target=powerpc64-linux-gnu", 1),
        # LLVM 17 also runs a shadow of the batch.
        ("clang-17", "", 2),
    ],
)
def test_batch_equals_separate_compiles(compiler, flags, batch_count):
    write_compiler(compiler)
    log = tl.capture(command := f"./cc {FLAGS} {flags}", score="size")
    start_count = Path("starts").read_text().count("-Oz")
    changes = get_changes(log.compute_advantages())
    assert count_batches() == batch_count
    # The others list the headers, run the front end, verify the log, and query the -cc1 job.
    assert Path("starts").read_text().count("-Oz") - start_count == 3 + batch_count
    assert changes == measure_flips(command, log)


@pytest.mark.parametrize("flags", ["-g -gsplit-dwarf", "-frecord-command-line"])
def test_object_that_embeds_paths_is_not_batched(flags):
    write_compiler()
    log = tl.capture(command := f"./cc {FLAGS} {flags}", score="size")
    assert get_changes(log.compute_advantages()) == measure_flips(command, log)
    assert count_batches() == 0


def test_batch_is_discarded_if_wrapper_modifies_objects():
    options = "--add-section .extra=a.c --set-section-flags .extra=alloc,readonly"
    write_compiler(
        script=f"""case "$*" in *-emit-llvm*|*-cc1*|*" -M "*|*"-###") exit ;; esac
for a; do [ "$last" = -o ] && {require_program("llvm-objcopy-22")} {options} "$a"; last=$a; done"""
    )
    log = tl.capture(command := f"./cc {FLAGS}", score="size")
    assert get_changes(log.compute_advantages()) == measure_flips(command, log)
    assert count_batches() == 1


def test_blame_with_custom_baseline_equals_unbatched_blame(monkeypatch):
    write_compiler()
    log = tl.capture(f"./cc {FLAGS}", policy=invert_default, score="size")

    def measure_blame():
        return log.blame(lambda o: o["inlining_default"]).to_records(), log.blame().to_records()

    records = measure_blame()
    assert count_batches() == 2 and measure_blame() == records and count_batches() == 2
    shutil.rmtree(CompileCache().directory)
    monkeypatch.setattr(batching, "STARTUP_BYTES", 0)
    assert measure_blame() == records and count_batches() == 2


def test_error_of_policy_in_batch_propagates():
    write_compiler()
    state = {"is_broken": False}

    def decide(observation):
        if state["is_broken"] and count_batches():
            raise ZeroDivisionError
        return observation["inlining_default"]

    log = tl.capture(f"./cc {FLAGS}", policy=decide, score="size")
    state["is_broken"] = True
    with pytest.raises(ZeroDivisionError):
        log.compute_advantages()
    assert count_batches() == 1


def test_blame_of_log_that_reached_growth_limit_is_batched(monkeypatch):
    write_compiler()
    shutil.copy(tl.sample("calculator") / "machine.c", "a.c")
    log = tl.capture(f"./cc {FLAGS}", policy=invert_default, score="size")
    size, blame = measure_size(), log.blame()
    assert "growth limit" in [entry.cause for entry in blame] and count_batches() == 1
    assert Path("starts").read_text().count("\n") < len(blame)
    assert blame.total_change == size - measure_plain_size(FLAGS)
    shutil.rmtree(CompileCache().directory)
    monkeypatch.setattr(batching, "STARTUP_BYTES", 0)
    assert log.blame().to_records() == blame.to_records()
