"""Real logs, repeated to any size."""

import lzma
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import numpy as np

import tensorlog_nb as tl
from tests.logs import encode_log, save_as_foreign_trace

MB = 1_000_000
SHORT_CONTEXTS = "priority, 40 observations a context"


@dataclass
class LogFactory:
    temporary_directory: Path
    originals: Path | None

    def write_by_size(self, name, size):
        return self._write_repeated(name, -(-size // len(self._read_original(name))))

    def write_by_length(self, name, observations):
        return self._write_repeated(
            name, -(-observations // len(tl.load(self._write_repeated(name, 1))))
        )

    def write_trace(self, advisor, size):
        """Write a trace in ml-compiler-opt's form, repeated to `size` bytes."""
        path = self.temporary_directory / f"{advisor}-trace"
        if self.originals:
            data = lzma.decompress((self.originals / f"{advisor}-trace.xz").read_bytes())
        else:
            save_as_foreign_trace(tl.load(tl.sample(advisor)), path)
            data = path.read_bytes()
        path.write_bytes(data * -(-size // len(data)))
        return path

    def get_module_bytes(self, name, observations):
        """Return the bytes of a log that ends after `observations` observations."""
        events = (
            self.write_by_length(name, observations + 1).read_bytes().split(b'\n{"observation":')
        )
        return b'\n{"observation":'.join(events[: observations + 1]) + b"\n"

    def _write_repeated(self, name, copies):
        path = self.temporary_directory / f"{name}-{copies}.log"
        if not path.exists():
            header, body = self._read_original(name).split(b"\n", 1)
            with path.open("wb") as file:
                file.writelines([header, b"\n", *[body] * copies])
        return path

    def _read_original(self, name):
        if name == SHORT_CONTEXTS:
            return _shorten_contexts(tl.load(self._write_repeated("priority", 1)))
        if self.originals:
            return lzma.decompress((self.originals / f"{name}.log.xz").read_bytes())
        if name == "priority-scored":
            return _make_scored_priority_log()
        return tl.sample(name).read_bytes()


def _shorten_contexts(log):
    """Return `log` as bytes, repeated into contexts of random lengths with a mean of 40."""
    lengths = np.random.default_rng(0).geometric(1 / 40, 1000).tolist()
    rows = np.arange(sum(lengths)) % len(log)
    columns = {name: column[rows] for name, column in log.to_numpy().items()}
    return encode_log(columns, contexts=list(zip(cycle(log.contexts.names), lengths)))


def _make_scored_priority_log():
    """Return the priority sample with an action and a score, as in development mode."""
    log = tl.load(tl.sample("priority"))
    columns = log.to_numpy()
    columns["priority"] = columns["li_size"].astype(np.float32)
    contexts = [(context.name, len(context)) for context in log.contexts]
    return encode_log(columns, scores=np.zeros(len(log)), contexts=contexts)
