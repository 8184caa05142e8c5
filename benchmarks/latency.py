"""Latency of every call

Each figure is in milliseconds, from opening the log to the finished display. It is the better of
two runs, or one run if a large log takes over half a second. The 20 kB log and the one with spaced
JSON are the inliner's, and the 10 MB and 100 MB logs the eviction advisor's. A dash is a call that
does not apply. The browser's figures are the kernel's share.
"""

import contextlib
import gzip
import io
import tempfile
import time
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
from IPython.core.interactiveshell import InteractiveShell

import tensorlog_nb as tl
from tests.logs import encode_log
from tests.tools import run_tensorlog
from tests.widgets.drivers import get_control, send_command

from .logs import MB
from .measure import print_table

MAX_REPEATED_SECONDS = 0.5


def run(logs):
    plt.switch_backend("agg")
    paths = _write_logs(logs)
    for title, calls in (
        ("From Python", _make_calls(logs.temporary_directory)),
        ("In an open browser", _make_browser_actions()),
    ):
        rows = (
            [name, *(_time_call(call, p) for p in paths.values())] for name, call in calls.items()
        )
        print_table(title, ["ms", *paths], rows)
    typical = {name: paths[name] for name in ("20 kB", "100 MB")}
    columns = [f"{interface}, {name}" for interface in ("magic", "shell") for name in typical]
    print_table(
        "Through the magic and the shell",
        ["ms", *columns],
        _time_commands(typical.values(), logs.temporary_directory),
    )


def _write_logs(logs):
    generator, typical = np.random.default_rng(0), logs.write_by_size("evict-scored", 10 * MB)
    count, normal = 100_000, lambda *shape: generator.standard_normal(shape, np.float32)
    inline = tl.load(logs.write_by_size("inline", 10 * MB)).to_numpy()
    synthetic_logs = {
        "100,000 contexts of one step": encode_log(
            {"x": normal(count), "y": generator.integers(0, 2, count)},
            scores=normal(count),
            contexts=[(f"_Z{len(str(index)) + 1}f{index}v", 1) for index in range(count)],
        ),
        "1,000 features, 10 MB": encode_log({f"f{index}": normal(2500) for index in range(1000)}),
        "one tensor of 100 MB": encode_log({"x": normal(1, 5000, 5000)}),
        "10 MB, gzip": gzip.compress(typical.read_bytes()),
        "10 MB, spaced JSON": encode_log(inline, separators=(", ", ": ")),
    }
    for number, data in enumerate(synthetic_logs.values()):
        (logs.temporary_directory / str(number)).write_bytes(data)
    sizes = {
        "20 kB": tl.sample("inline"),
        "10 MB": typical,
        "100 MB": logs.write_by_size("evict-scored", 100 * MB),
    }
    return sizes | {
        name: logs.temporary_directory / str(number) for number, name in enumerate(synthetic_logs)
    }


def _get_feature_name(log):
    return "liverange_size" if "liverange_size" in log else next(iter(log.features))


def _make_browser_actions():
    def make_tab_action(name):
        return lambda browser, _: setattr(get_control(browser, "tabs"), "value", name)

    def query(browser, log):
        get_control(browser, "query").value = f"any({_get_feature_name(log)} > 0.5)"

    def search(browser, log):
        get_control(browser, "search").value = log.contexts.names[-1]

    actions = {
        "a step": lambda browser, _: send_command(browser, "step", 1),
        "a jump to the end": lambda browser, _: send_command(browser, "last"),
        "the next NaN": lambda browser, _: send_command(browser, "next_non_finite"),
        "a query": query,
        "a search for a context": search,
        "the Slice tab": make_tab_action("Slice"),
        "the Distribution tab": make_tab_action("Distribution"),
    }
    return {name: partial(_time_in_browser, action) for name, action in actions.items()}


def _time_in_browser(action, log):
    browser = log.browse()
    start = time.perf_counter()
    action(browser, log)
    seconds = time.perf_counter() - start
    browser.close()
    return seconds


def _make_calls(directory):
    def make_save_call(suffix):
        return lambda log: log.save(directory / f"saved{suffix}")

    def make_plot_call(kind, count):
        def draw(log):
            axes = getattr(log.plot, kind)(*[_get_feature_name(log)] * count)
            (figure := np.ravel(axes)[0].figure).savefig(io.BytesIO())
            plt.close(figure)

        return draw

    return {
        "`load`": len,
        "overview": lambda log: log,
        "`log[i]`": lambda log: log[len(log) // 2],
        "`log[name]`": lambda log: log[_get_feature_name(log)],
        "`iter`": lambda log: sum(1 for _ in log),
        "`contexts`": lambda log: log.contexts,
        "`check`": tl.Log.check,
        "`describe`": tl.Log.describe,
        "`where`": lambda log: len(log.where(f"any({_get_feature_name(log)} > 0.5)")),
        "`top`": lambda log: len(log.top(10, f"max({_get_feature_name(log)})")),
        "`sort`": lambda log: len(log.sort(f"max({_get_feature_name(log)})")),
        "`with_column`": lambda log: len(log.with_column("added", np.arange(len(log)))),
        "`refresh`": lambda log: len(log.refresh()),
        "`agreement`": lambda log: log.with_column(
            "inlining_decision", log["inlining_default"]
        ).agreement(),
        "`rank_features`": tl.Log.rank_features,
        "`compare`": lambda log: tl.compare(log, log[:]),
        "`compare`, three runs": lambda log: tl.compare(log, log[:], log[:]),
        "`diff`": lambda log: tl.diff(log, log[:]),
        "`vocab`": tl.Log.vocab,
        "`vocab` and `check_vocab`": lambda log: log.check_vocab(log.vocab()),
        "`to_numpy`": tl.Log.to_numpy,
        "`to_pandas`": lambda log: len(log.to_pandas()),
        "`to_arrow`": tl.Log.to_arrow,
        "`to_dask`, computed": lambda log: len(log.to_dask().compute()),
        "`save`, in parts": lambda log: log.save(tempfile.mkdtemp(dir=directory), partition="size"),
        **{
            f"`save` {s}": make_save_call(s)
            for s in (".log", ".parquet", ".npz", ".csv", ".tfrecord", ".html")
        },
        **{
            f"`plot.{kind}`": make_plot_call(kind, count)
            for kind, count in {
                "scores": 0,
                "hist": 1,
                "ecdf": 1,
                "timeline": 1,
                "scatter": 2,
                "grid": 0,
            }.items()
        },
        "`browse`": lambda log: log.browse().close(),
    }


def _time_call(call, path):
    def time_once():
        start = time.perf_counter()
        if isinstance(result := call(tl.load(path)), float):
            return result
        getattr(result, "_repr_mimebundle_", dict)()
        return time.perf_counter() - start

    try:
        # The first run on a small log may include an import, so it is always repeated.
        if (seconds := time_once()) <= MAX_REPEATED_SECONDS or path == tl.sample("inline"):
            seconds = min(seconds, time_once())
    except tl.TensorLogError:
        return "–"
    return f"{seconds * 1000:,.0f}"


def _time_commands(paths, directory):
    shell = InteractiveShell.instance()
    shell.run_line_magic("load_ext", "tensorlog_nb")
    commands = [
        "info",
        "list",
        "print NAME -n 1 -s",
        "dump",
        "check",
        "where any(NAME)",
        "describe",
    ]
    commands += [
        "contexts",
        "files",
        "rank",
        "compare LOG",
        "diff LOG",
        "vocab",
        "plot hist NAME -o OUT.png",
        "save OUT.parquet",
    ]

    def run_magic(argv):
        with contextlib.redirect_stdout(io.StringIO()):
            return shell.run_line_magic("tensorlog", " ".join(argv))

    def time_command(interface, command, path):
        text = command.replace("NAME", _get_feature_name(tl.load(path))).replace("LOG", str(path))
        name, *rest = text.replace("OUT", str(directory / "out")).split()
        return _time_call(lambda _: interface([name, str(path), *rest]), tl.sample("inline"))

    def run_executable(argv):
        if run_tensorlog(*argv).returncode > 1:
            raise tl.TensorLogError("The command does not apply to this log.")

    for command in commands:
        times = (
            time_command(interface, command, path)
            for interface in (run_magic, run_executable)
            for path in paths
        )
        yield f"`{command.split()[0]}`", *times
