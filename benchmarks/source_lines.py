"""Source lines

Matching clang's remarks to a log, and rendering a long source file.
"""

import itertools
import math
import re

import yaml

import tensorlog_nb as tl
from tensorlog_nb.render.results.syntax_highlighting import _tokenize_lines

from .logs import LogFactory
from .measure import format_ms, measure_medians, print_table

LINE_COUNT = 10_000


def run(logs):
    columns = ["remarks", "matching", "per remark", "parsing with yaml.CBaseLoader", "ratio"]
    print_table(
        "Remarks",
        columns,
        (_measure_remark_matching(logs, count) for count in (1000, 10_000)),
    )
    cases = [(100, None), (1, None), (100, f"1-{LINE_COUNT}"), (1, f"1-{LINE_COUNT}")]
    rows = (_measure_rendering(logs, *case) for case in cases)
    print_table(
        f"A file of {LINE_COUNT:,} lines", ["annotated lines", "range", "HTML and text"], rows
    )


def _measure_remark_matching(logs, count):
    log, remarks = _repeat_sample(logs, count)

    def parse():
        with remarks.open("rb") as file:
            return list(yaml.load_all(file, yaml.CBaseLoader))

    our_seconds, yaml_seconds = measure_medians(lambda: log.with_remarks(remarks), parse, rounds=2)
    per_remark = f"{our_seconds / len(log) * 1e6:.0f} µs"
    return (
        f"{len(log):,}",
        format_ms(our_seconds),
        per_remark,
        format_ms(yaml_seconds),
        f"{our_seconds / yaml_seconds:.2f}",
    )


def _measure_rendering(logs, spacing, lines):
    """Time the view of a file with a remark on every `spacing`-th line."""
    code = tl.sample("kernels.cpp").read_text().splitlines()
    # Numbered, so that the highlighter cannot cache repeated text.
    text = "".join(f"{code[index % len(code)]} // {index}\n" for index in range(LINE_COUNT))
    (logs.temporary_directory / "kernels.cpp").write_text(text)
    log, remarks = _repeat_sample(logs, LINE_COUNT // spacing)
    numbers = (index * spacing % LINE_COUNT + 1 for index in itertools.count())
    remarks.write_text(
        re.sub(r"Line: \d+", lambda _: f"Line: {next(numbers)}", remarks.read_text())
    )
    log = log.with_remarks(remarks).with_source_root(logs.temporary_directory)

    def render():
        _tokenize_lines.cache_clear()
        return log[:].source("kernels.cpp", lines=lines)._repr_mimebundle_()

    return (
        f"{LINE_COUNT // spacing:,}",
        lines or "none",
        format_ms(*measure_medians(render, rounds=2)),
    )


def _repeat_sample(logs, count):
    """Return at least `count` observations of the sample, and the path of their remarks."""
    sample, remarks = tl.load(tl.sample("inline")), logs.temporary_directory / "remarks.yaml"
    copies = math.ceil(count / len(sample))
    remarks.write_bytes(tl.sample("inline.opt.yaml").read_bytes() * copies)
    return tl.load(
        LogFactory(logs.temporary_directory, None).write_by_length("inline", count)
    ), remarks
