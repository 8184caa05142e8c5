"""The example format of docs/architecture.md works without any other change."""

import gzip
import re
from pathlib import Path

import numpy as np

import tensorlog_nb as tl
from tensorlog_nb.io import registry

from ..logs import load_without_warnings

ARCHITECTURE = Path(__file__).parents[2] / "docs" / "architecture.md"


def test_documented_format_loads_from_files_and_directories(tmp_path, monkeypatch):
    section = ARCHITECTURE.read_text("utf-8").partition("## Adding a format")[2]
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], namespace := {})
    readers = [namespace["LossFormat"](), *registry.FILE_READERS]
    monkeypatch.setattr(registry, "FILE_READERS", readers)
    data = b"".join(b"LOSS" + np.float32(loss).tobytes() for loss in (2, 1, np.nan))
    (tmp_path / "a").write_bytes(data[:16])
    log = tl.load(tmp_path / "a")
    (tmp_path / "a").write_bytes(data)
    assert len(log) == 2 and len(log.refresh()) == 3 and log.check().serious
    (tmp_path / "b.gz").write_bytes(gzip.compress(data[:-1]))
    corpus = load_without_warnings(tmp_path)
    assert corpus.files["b.gz"]["loss"].tolist() == [2, 1]
    assert [(problem.byte_offset, problem.truncated) for problem in corpus.problems] == [(16, True)]
    corrupt_log = load_without_warnings(data[:8] + b"JUNK" + data[4:])
    assert corrupt_log["loss"].tolist() == [2] and corrupt_log.problems[0].byte_offset == 8
