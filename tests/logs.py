"""Logs for tests: real ones by name, and synthetic ones encoded line by line."""

import io
import json
import warnings
from pathlib import Path

import numpy as np

import tensorlog_nb as tl
from tensorlog_nb.formats.trace.reader import MESSAGES
from tensorlog_nb.storage.framing import frame_record, iter_records

DATA = Path(__file__).parent / "data"
SAMPLES = ["all-types", "evict", "evict-scored", "inline", "inline-clang19", "priority"]
EDGE_CASES = sorted(path.stem for path in DATA.glob("edge/*.log"))
DUMPS = {name: DATA / "tfdbg" / name for name in ("eager", "full_health")}
DUMPS["full_tensor"] = tl.sample("tfdbg")
C_TYPES = {"float32": "float", "float64": "double"}


def get_log_path(name):
    return DATA / "edge" / f"{name}.log" if name in EDGE_CASES else tl.sample(name)


def load_without_warnings(source):
    """Load a log from a name, bytes or a path, suppressing `TensorLogWarning`."""
    if isinstance(source, str):
        source = get_log_path(source)
    with warnings.catch_warnings(action="ignore", category=tl.TensorLogWarning):
        return tl.load(io.BytesIO(source) if isinstance(source, bytes) else source)


def make_spec(name, dtype="int64", shape=(1,)):
    return {"name": name, "type": C_TYPES.get(dtype, f"{dtype}_t"), "port": 0, "shape": list(shape)}


def encode_line(separators=(",", ":"), **fields):
    return json.dumps(fields, separators=separators).encode() + b"\n"


def encode_log(columns, *, scores=None, contexts=None, separators=(",", ":")):
    """Return the bytes of a log. `contexts` has (name, length) pairs; None scores are omitted."""
    columns = {name: np.asarray(values) for name, values in columns.items()}
    count = len(next(iter(columns.values())))
    header = {
        "features": [make_spec(n, a.dtype.name, a.shape[1:] or [1]) for n, a in columns.items()]
    }
    if scores is not None:
        header["score"] = make_spec("reward", "float32")
    chunks, rows = [encode_line(separators, **header)], iter(range(count))
    for name, length in contexts or [("", count)]:
        chunks.append(encode_line(separators, context=name))
        for observation_id, row in zip(range(length), rows, strict=False):
            chunks.append(encode_line(separators, observation=observation_id))
            chunks += [*(values[row].tobytes() for values in columns.values()), b"\n"]
            if scores is not None and scores[row] is not None:
                chunks += [
                    encode_line(separators, outcome=observation_id),
                    np.float32(scores[row]).tobytes(),
                    b"\n",
                ]
    return b"".join(chunks)


def make_log(columns, **options):
    return load_without_warnings(encode_log(columns, **options))


def save_as_foreign_trace(log, path):
    """Save a trace without tensorlog_nb's metadata, as ml-compiler-opt does."""
    log.save(temporary_path := path.with_name(".ours.tfrecord"))
    examples = [
        MESSAGES.SequenceExample.FromString(data)
        for data, _ in iter_records(temporary_path.read_bytes())
    ]
    temporary_path.unlink()
    for example in examples:
        example.ClearField("context")
    path.write_bytes(b"".join(b"".join(frame_record(e.SerializeToString())) for e in examples))


def repeat_log_bytes(name, size):
    header, body = get_log_path(name).read_bytes().split(b"\n", 1)
    return header + b"\n" + body * -(-size // len(body))


def get_log_content(log):
    """Return all data of a log, in a form that compares bit for bit."""
    return {
        "features": {name: (a.dtype, a.shape, a.tobytes()) for name, a in log.to_numpy().items()},
        "scores": None if log.scores is None else log.scores.tolist(),
        "contexts": [(context.name, len(context)) for context in log.contexts],
    }
