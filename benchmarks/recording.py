"""Capture and `Writer`

The host's CPU time per decision of clang 22, with a trivial policy, and the throughput of `Writer`
with its trail.
"""

import json
import statistics
import struct
import time
from itertools import compress, count

import numpy as np
from compilerinterface import log_reader as bridge

import tensorlog_nb as tl
from tensorlog_nb.compiler.process.channel import CompilerChannel, parse_command
from tensorlog_nb.compiler.process.invocation import Invocation
from tensorlog_nb.core.advisors import get_advisor
from tensorlog_nb.formats.llvm.syntax import parse_header

from .measure import measure_medians, print_table

COPIES = 6


def run(logs):
    command = ["clang-22", "-O2", "-fsyntax-only", "-Xclang", "-emit-codegen-only"]
    command += [str(tl.sample("kernels.cpp"))] * COPIES
    advisors = "inline", "evict", "priority"
    rows = (
        _measure_hosts(command, advisor, logs.temporary_directory / "captured")
        for advisor in advisors
    )
    print_table(
        "Capture",
        ["per decision", "ours, with saving", "compilerinterface, without", "the pipes alone"],
        rows,
    )
    print_table(
        "Writer",
        ["64 kB an observation", "raw writes", "ratio"],
        [_measure_writer(logs.temporary_directory / "written")],
    )


def _measure_hosts(command, advisor, out):
    ours, theirs, pipes = (
        statistics.median(host(command, advisor, out) for _ in range(3)) * 1e6
        for host in (_capture_with_tensorlog, _capture_with_peer, _serve_raw_pipes)
    )
    return advisor, f"{ours:.0f} µs", f"{theirs:.0f} µs ({theirs / ours:.1f}×)", f"{pipes:.0f} µs"


def _capture_with_tensorlog(command, advisor, out):
    times = []

    def policy(step):
        times.append(time.process_time())
        return int(step.array("mask").argmax()) if advisor == "evict" else 0

    tl.capture(command, advisor, policy=policy, out=out)
    return np.median(np.diff(times))


def _open_channel(command, advisor):
    invocation = Invocation(parse_command(command))
    definition = get_advisor(advisor)
    flags = [definition.default_flag] if definition.default_flag else []
    return CompilerChannel(
        lambda base, _: invocation.build_advisor_argv(definition, base, *flags), None
    )


def _serve_raw_pipes(command, advisor, out):
    """Time the minimum that any host must do: read the bytes, and reply."""
    channel, times = _open_channel(command, advisor), []
    size = parse_header(channel.stream.readline()).record_bytes + 1
    for line in channel.stream:
        if line.startswith(b'{"observation"'):
            record = channel.stream.read(size)
            times.append(time.process_time())
            action = record.index(1) // 8 if advisor == "evict" else 0
            channel.send_reply(struct.pack("<f" if advisor == "priority" else "<q", action))
    channel.close()
    return np.median(np.diff(times))


def _capture_with_peer(command, advisor, out):
    channel, times = _open_channel(command, advisor), []
    for line in channel.stream:
        if "features" in (event := json.loads(line)):
            specs = list(map(bridge.TensorSpec.from_dict, event["features"]))
        elif "observation" in event:
            tensors = [bridge.read_tensor(channel.stream, spec) for spec in specs]
            channel.stream.readline()
            times.append(time.process_time())
            action = next(compress(count(), tensors[0])) if advisor == "evict" else 0
            channel.send_reply(struct.pack("<f" if advisor == "priority" else "<q", action))
    channel.close()
    return np.median(np.diff(times))


def _measure_writer(path):
    tensors, step_count = {name: np.ones(4000, np.float32) for name in "abcd"}, 3000
    record = b"".join(tensors.values())

    def write_with_writer():
        with tl.Writer(path) as writer:
            for _ in range(step_count):
                writer.observe(tensors)
        path.unlink()

    def write_raw():
        with path.open("wb") as file:
            for _ in range(step_count):
                file.write(record)
        path.unlink()

    times = measure_medians(write_with_writer, write_raw)
    speeds = [step_count * len(record) / seconds / 1e6 for seconds in times]
    return f"{speeds[0]:,.0f} MB/s", f"{speeds[1]:,.0f} MB/s", f"{speeds[0] / speeds[1]:.2f}"
