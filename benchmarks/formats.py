"""Other formats

Bridge messages have seven tensors. The comparisons with TensorFlow run when `TENSORFLOW_PYTHON`
names a Python that has it. TensorFlow parses a trace with `tf.data` and
`parse_single_sequence_example` on two threads, in its own process, and its imports are not timed.
"""

import os
import subprocess

import numpy as np
from compilerinterface import log_reader as bridge

import tensorlog_nb as tl
from tensorlog_nb.storage import framing
from tests.logs import encode_line, make_spec

from .logs import MB
from .measure import format_ms, format_peer_time, measure_medians, print_table

PARSE_TRACE = """
import statistics, sys, timeit, tensorflow as tf
records = tf.data.TFRecordDataset(sys.argv[1])
lists = max((tf.train.SequenceExample.FromString(r.numpy()) for r in records.take(2)),
            key=lambda example: example.ByteSize()).feature_lists.feature_list
def kind(step):
    ints, floats = len(step.int64_list.value), len(step.float_list.value)
    return tf.io.FixedLenSequenceFeature([ints or floats], tf.int64 if ints else tf.float32, True)
kinds = {name: kind(steps.feature[0]) for name, steps in lists.items()}
parse = lambda record: tf.io.parse_single_sequence_example(record, None, kinds)[1]
parsed = records.map(parse, num_parallel_calls=2)
times = timeit.repeat(lambda: list(parsed.as_numpy_iterator()), number=1, repeat=6)
print(statistics.median(times[1:]))
"""
MAKE_DUMP = """
import sys, tensorflow as tf
tf.debugging.experimental.enable_dump_debug_info(sys.argv[1], "FULL_TENSOR", -1)
step, x = tf.function(lambda x: tf.tanh(x @ x / 16 + 1) - 0.5), tf.ones((16, 16))
for _ in range(3000):
    x = step(x)
tf.debugging.experimental.disable_dump_debug_info()
"""
READ_DUMP = """
import sys, time
from tensorflow.python.debug.lib.debug_events_reader import DebugDataReader
start = time.perf_counter()
reader = DebugDataReader(sys.argv[1])
reader.update()
values = [reader.graph_execution_trace_to_tensor_value(t) for t in reader.graph_execution_traces()]
values += [reader.execution_to_tensor_values(each) for each in reader.executions()]
print(time.perf_counter() - start)
"""


def run(logs):
    rows = [
        _measure_stream(logs.temporary_directory / "stream", varied) for varied in (False, True)
    ]
    print_table(
        "Bridge streams", ["50,000 messages", "`load().to_numpy()`", "compilerinterface"], rows
    )
    if python := os.environ.get("TENSORFLOW_PYTHON"):
        rows = [_measure_trace(logs, advisor, python) for advisor in ("inline", "evict")]
        rows.append(_measure_dump(logs.temporary_directory / "dump", python))
        print_table("TensorFlow's formats", ["", "`load().to_numpy()`", "TensorFlow"], rows)


def _measure_stream(path, varied):
    generator = np.random.default_rng(0)
    types = ["uint8", "int32", "uint8", "float32", "int32", "float64", "int64"]
    with path.open("wb") as file:
        for _ in range(50_000):
            sizes = [16, 1, 1, 8, 16, 16, 8]
            if varied:
                sizes[0], sizes[3], sizes[4], sizes[6] = generator.integers(0, 32, 4).tolist()
            specs = [
                make_spec(f"tensor_{index}", t, [sizes[index]]) for index, t in enumerate(types)
            ]
            tensors = (np.ones(size, t).tobytes() for size, t in zip(sizes, types, strict=True))
            file.write(
                framing.frame_message(encode_line(features=specs) + b"".join(tensors) + b"\n")
            )

    def read_with_peer():
        with path.open("rb") as file:
            messages = bridge.read_stream2(file)
            while file.read(8):
                next(messages)

    ours, peer = measure_medians(lambda: tl.load(path).to_numpy(), read_with_peer, rounds=3)
    return "shapes vary" if varied else "one schema", format_ms(ours), format_peer_time(peer, ours)


def _run_script(python, code, path):
    return subprocess.run([python, "-c", code, path], check=True, capture_output=True).stdout


def _measure_trace(logs, advisor, python):
    path = logs.write_trace(advisor, 100 * MB)
    (ours,) = measure_medians(lambda: tl.load(path).to_numpy())
    peer = float(_run_script(python, PARSE_TRACE, path).split()[-1])
    return f"100 MB of {advisor} trace", format_ms(ours), format_peer_time(peer, ours)


def _measure_dump(path, python):
    _run_script(python, MAKE_DUMP, path)
    (ours,) = measure_medians(lambda: tl.load(path).to_numpy(), rounds=3)
    peer = float(_run_script(python, READ_DUMP, path).split()[-1])
    return "dump of 3,000 steps", format_ms(ours), format_peer_time(peer, ours)
