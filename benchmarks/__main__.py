import argparse
import importlib
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tensorlog_nb.runtime.threads import CORE_COUNT

from .logs import LogFactory
from .measure import SLOW_SECONDS

SECTION_NAMES = [
    "reading",
    "formats",
    "browser",
    "analyses",
    "corpora",
    "explaining",
    "watching",
    "watch_logs",
    "diff",
    "model_files",
    "checkpoints",
    "display",
    "summary",
    "device_tensors",
    "plots",
    "recording",
    "source_lines",
    "latency",
]
INTRODUCTION = """# Performance

`make benchmark` writes this page in about 15 minutes. It needs Chromium, clang 22, 6 GB of
temporary space, and Debian's `libstb-dev` and `nlohmann-json3-dev`. `python -m benchmarks NAME`
prints one section.

The figures are wall-clock times on {cores} cores ({processor}), with Python {python} and NumPy
{numpy}. Each section runs in its own process, and its files are in the page cache. Unless it says
otherwise, tensorlog_nb and its peers alternate, and a time is the median after a warm-up round. A
call that takes over {slow_seconds} s is timed once. A ratio in parentheses is the peer's time over
ours, so larger is better. Peak memory is that of a new process.

The logs are {logs}."""
SECTION_CODE = "import sys; from benchmarks.__main__ import run_section; run_section(*sys.argv[1:])"
BUNDLED_LOGS_TEXT = "the bundled samples, repeated to size; `--logs DIRECTORY` repeats others"
CUSTOM_LOGS_TEXT = "real ones that were given with `--logs DIRECTORY`, repeated to size"


def get_processor_name():
    return re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text("utf-8"))[1]


def run_section(name, originals=None):
    module = importlib.import_module(f".{name}", __package__)
    print(f"\n## {module.__doc__.strip()}")
    with tempfile.TemporaryDirectory() as directory:
        module.run(LogFactory(Path(directory), originals and Path(originals)))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"any of {', '.join(SECTION_NAMES)}"
    )
    parser.add_argument(
        "--logs", type=Path, help="a directory of logs to repeat, in place of the bundled samples"
    )
    options = parser.parse_args()
    print(
        INTRODUCTION.format(
            cores=CORE_COUNT,
            processor=get_processor_name(),
            python=platform.python_version(),
            numpy=np.__version__,
            slow_seconds=SLOW_SECONDS,
            logs=CUSTOM_LOGS_TEXT if options.logs else BUNDLED_LOGS_TEXT,
        ),
        flush=True,
    )
    # Without cached bytecode, startup times would measure the Python compiler.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    failed_names = []
    for name in options.names or SECTION_NAMES:
        # Dask leaves settings for the allocator and for threads in the environment of its process.
        arguments, start = [name, options.logs] if options.logs else [name], time.perf_counter()
        if subprocess.call([sys.executable, "-c", SECTION_CODE, *arguments]):
            failed_names.append(name)
        print(f"{name} took {time.perf_counter() - start:.0f} s", file=sys.stderr)
    if failed_names:
        sys.exit(f"These sections failed: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
