"""Explaining a policy

`blame` is compared with the loop that a user would write: a `tl.capture` from source for the
default and for each departure. `compute_advantages` is compared with a loop of `what_if`, for 24
decisions. Both start with an empty cache, and CPU time includes every subprocess. On the two large
modules, the loop is timed on 2 decisions and scaled. `with_policy` is compared with a plain
`set_tensor` and `invoke` loop over `log.to_numpy()`. Each pair must return the same results. It
needs the headers of stb and nlohmann/json (Debian's libstb-dev and nlohmann-json3-dev).
"""

import lzma
import os
import time
from contextlib import contextmanager
from functools import partial
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import tensorlog_nb as tl
from tests.policies import MODELS

from .logs import MB
from .measure import (
    format_ms,
    format_peer_time,
    measure_medians,
    measure_peak_megabytes,
    print_table,
)

JSON_SOURCE = """#include <nlohmann/json.hpp>
std::string with_port(const std::string &text) {
  auto config = nlohmann::json::parse(text);
  config["port"] = config.value("port", 80);
  return config.dump();
}
"""
# With its implementation switched on, this is 8,000 lines of C.
IMAGE_SOURCE = "#define STB_IMAGE_IMPLEMENTATION\n#include <stb/stb_image.h>\n"
DECISION_COUNT = 24


def run(logs):
    small_source = (tl.sample("calculator") / "machine.c").read_text("utf-8")
    sources = {
        "C, 38 lines": ("small.c", small_source),
        "C, stb_image": ("a.c", IMAGE_SOURCE),
        "C++, nlohmann/json": ("a.cpp", JSON_SOURCE),
    }
    commands = {
        title: _write_source(logs.temporary_directory / name, text)
        for title, (name, text) in sources.items()
    }
    small, image, json = commands
    cpu_columns = ["CPU", "loop's CPU"]
    columns = ["module", "decisions", "departures", "`blame`", "loop of captures", *cpu_columns]
    # The last value of a case is the number of decisions on which the loop is timed.
    blame_cases = [(small, DECISION_COUNT, DECISION_COUNT), (image, 8, 2)]
    rows = ((title, *_measure_blame(commands[title], *counts)) for title, *counts in blame_cases)
    print_table("Blame", columns, rows)
    columns = ["module", "policy", "`compute_advantages`", "loop of `what_if`", *cpu_columns]
    cases = [(small, policy, DECISION_COUNT) for policy in ("default", "never")]
    cases += [(image, "default", 2), (json, "default", 2)]
    rows = (
        (title, policy, *_measure_advantages(commands[title], policy, loop_count))
        for title, policy, loop_count in cases
    )
    print_table("Advantages", [*columns, "cached"], rows)
    paths = {
        "inline": logs.write_by_size("inline", 50 * MB),
        "evict": logs.write_by_size("evict-scored", 300 * MB),
    }
    rows = (_measure_with_policy(path, name) for name, path in paths.items())
    print_table(
        "A model's actions", ["log", "observations", "`with_policy`", "loop", "peak memory"], rows
    )


def _write_source(path, text):
    path.write_text(text, encoding="utf-8")
    return ["clang-22", "-Oz", "-c", path, "-o", path.with_suffix(".o")]


@contextmanager
def _use_empty_cache():
    with TemporaryDirectory() as directory, patch.dict(os.environ, XDG_CACHE_HOME=directory):
        yield


def _measure_time(function):
    """Return the result of `function`, and its wall and CPU seconds, subprocesses included."""
    start = np.array([time.perf_counter(), sum(os.times()[:4])])
    result = function()
    return result, [time.perf_counter(), sum(os.times()[:4])] - start


def _format_times(our_times, loop_times):
    """Return the cells for wall time and then for CPU time."""
    pairs = zip(our_times, loop_times, strict=True)
    return [
        cell for ours, loop in pairs for cell in (format_ms(ours), format_peer_time(loop, ours))
    ]


def _measure_blame(command, departure_count, loop_count):
    spacing = max(1, len(tl.capture(command)) // departure_count)

    def policy(observation, last_id=np.inf):
        is_departure = observation.id % spacing == 0 and observation.id <= last_id
        return bool(observation.array("inlining_default")) != is_departure

    log = tl.capture(command, policy=policy, score="size")
    departures = range(0, len(log), spacing)
    policies = ["default", *(partial(policy, last_id=index) for index in departures[:loop_count])]

    def run_loop():
        # Like blame, the loop disables the growth limit.
        unlimited = [*command, "-mllvm", "-ml-advisor-size-increase-threshold=1e30"]
        runs = [
            tl.capture(unlimited if callable(p) else command, policy=p, score="size")
            for p in policies
        ]
        return np.diff([run.scores[-1] for run in runs]).tolist()

    # The captures above were the warm-up.
    with _use_empty_cache():
        blame, our_times = _measure_time(log.blame)
    changes, loop_times = _measure_time(run_loop)
    entries = sorted(entry for entry in blame if entry.index is not None)
    assert [entry.change for entry in entries[:loop_count]] == changes
    loop_times *= (len(departures) + 1) / len(policies)
    return f"{len(log):,}", len(departures), *_format_times(our_times, loop_times)


def _measure_advantages(command, policy, loop_count):
    log = tl.capture(command, policy=policy, score="size")
    with _use_empty_cache():
        advantages, our_times = _measure_time(partial(log.compute_advantages, DECISION_COUNT))
        _, (cached_time, _) = _measure_time(partial(log.compute_advantages, DECISION_COUNT))
        entries = sorted(advantages)[:: DECISION_COUNT // loop_count]
        changes, loop_times = _measure_time(
            lambda: [log.what_if(entry.index).total_change for entry in entries]
        )
    assert [entry.change for entry in entries] == changes
    loop_times *= len(advantages) / len(entries)
    return *_format_times(our_times, loop_times), format_ms(cached_time)


def _measure_with_policy(path, name):
    log, policy, actions = tl.load(path), tl.load_policy(MODELS[name]), {}
    interpreter = Interpreter(model_content=lzma.decompress(MODELS[name].read_bytes()))
    interpreter.allocate_tensors()
    output = interpreter.get_output_details()[0]["index"]

    def run_with_policy():
        actions["ours"] = log.with_policy(policy)["policy"].array

    def run_loop():
        columns, inputs, actions["loop"] = log.to_numpy(), [], []
        for port in interpreter.get_input_details():
            if (feature := port["name"].removeprefix("action_").removesuffix(":0")) in columns:
                inputs.append((port["index"], columns[feature].reshape(-1, *port["shape"])))
        for row in range(len(log)):
            for tensor, values in inputs:
                interpreter.set_tensor(tensor, values[row])
            interpreter.invoke()
            actions["loop"].append(interpreter.get_tensor(output))

    our_time, loop_time = measure_medians(run_with_policy, run_loop, rounds=3)
    assert np.array_equal(actions["ours"], actions["loop"])
    code = f"import tensorlog_nb as tl; tl.load({str(path)!r}).with_policy({str(MODELS[name])!r})"
    title, peak = (
        f"{name}, {path.stat().st_size / MB:.0f} MB",
        f"{measure_peak_megabytes(code):.0f} MB",
    )
    return title, f"{len(log):,}", format_ms(our_time), format_peer_time(loop_time, our_time), peak
