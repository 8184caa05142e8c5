"""The public functions that load logs, compare them, and display arrays."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, overload

from ..arrays.tensor import to_tensor
from ..core.view import View
from ..errors import UnknownNameError
from ..text_formatting import find_close_matches
from .log import Log, publish_log

if TYPE_CHECKING:
    from ..analysis.alignment import NameMap
    from ..analysis.comparison.many_runs import Comparisons
    from ..analysis.comparison.two_runs import Comparison
    from ..analysis.diff import Diff
    from ..analysis.model_diff import ModelDiff
    from ..inference.saved_policy import SavedPolicy
    from ..widgets.tensor_widgets import Histogram, Slicer

type LogOrPath = Log | str | PathLike[str]


def load(
    source: str | PathLike[str] | Iterable[str | PathLike[str]] | IO[bytes],
    *,
    strict: bool = False,
    keys: str | PathLike[str] | None = None,
    client: Any = None,
    trust: bool = False,
) -> Log:
    """Load a log from a path or binary file object, or a corpus from a directory, glob or list.

    The format and the compression are detected from the content. For a truncated or corrupt log,
    the result contains the observations before the error, `log.problems` lists the cause, and a
    warning is issued; with `strict`, it raises instead. `keys` is a file that names the records of
    a trace. With a Dask `client`, its workers do the reading, now and for every later analysis.
    `trust` allows the log's recorded command to be run again.

    >>> len(tl.load(tl.sample("inline")))
    65
    """
    from ..io.loading import open_view

    return publish_log(open_view(source, strict=strict, keys=keys, client=client, trust=trust))


@overload
def compare(a: LogOrPath, b: LogOrPath) -> Comparison[Log]: ...
@overload
def compare(a: LogOrPath, b: LogOrPath, c: LogOrPath, /, *more: LogOrPath) -> Comparisons[Log]: ...
@overload
def compare(a: Mapping[Any, LogOrPath] | list[LogOrPath]) -> Comparisons[Log]: ...
def compare(a: Any, b: Any = None, *more: Any) -> Comparison | Comparisons:
    """Compare run `b` with run `a`: their scores, first divergence, schema and drift.

    Each is a log, or the path of one. With more runs, or with one list or dict of them, each
    run is compared with the first.

    >>> tl.compare(tl.sample(), tl.sample()).ties
    6
    >>> tl.compare({"default": tl.sample(), "trained": tl.sample()}).best
    'default'
    """
    from ..analysis.comparison.many_runs import compare_many
    from ..analysis.comparison.two_runs import compare

    if b is not None and not more:
        return compare(_to_view(a), _to_view(b))
    if b is None and isinstance(a, Mapping):
        return compare_many(list(map(_to_view, a.values())), list(map(str, a)))
    runs = [a, b, *more] if b is not None else a if isinstance(a, list | tuple) else [a]
    return compare_many(list(map(_to_view, runs)))


def _to_view(log: LogOrPath) -> View[Log]:
    from ..io.loading import as_view

    return as_view(log).with_log_factory(Log)


def diff(
    reference: Any,
    other: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    name_map: NameMap | None = None,
) -> Diff:
    """Compare `other` with `reference` element by element, and locate the error.

    Each is an array, a nested dict or module of arrays, an observation, a log or a path. A value
    is mismatched if `abs(other - reference) > atol + rtol * abs(reference)`. By default `rtol` is
    1e-5 and `atol` 1e-8, as in `np.isclose`, and two integers must be equal. `name_map` is a
    mapping or a function from the names of `other` to those of `reference`.

    >>> quantized = tl.load(tl.sample("armnn-bad-scale"))
    >>> quantized = quantized.with_quantization(tl.sample("armnn-bad-scale.csv"))
    >>> tl.diff(tl.sample("armnn-float"), quantized).suspect
    'block2/conv'
    """
    from ..analysis.diff import Tolerance, diff_inputs

    return diff_inputs(reference, other, Tolerance(rtol, atol), name_map)


def diff_models(
    reference: Any, other: Any, inputs: Any, *, mask: Any = None, name_map: NameMap | None = None
) -> ModelDiff:
    """Run two models on `inputs`, and find the layers of `other` that cause its error.

    `reference` and `other` are PyTorch modules, or paths of .onnx or .tflite files. `inputs` is a
    tensor, a tuple or a dict. `mask` is 0 at padding positions, and defaults to the input
    `attention_mask`. `name_map` is a mapping or a function from the layer names of `other` to
    those of `reference`. Neither model is modified.

    >>> import copy, torch
    >>> model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
    >>> other = copy.deepcopy(model)
    >>> other[1].weight.data *= 4
    >>> tl.diff_models(model, other, torch.randn(2, 8)).suspect
    '1'
    """
    from ..analysis import model_diff

    return model_diff.diff_models(reference, other, inputs, mask, name_map)


def load_policy(path: str | PathLike[str]) -> SavedPolicy:
    """Load a trained model from an ml-compiler-opt policy directory, or a .tflite or .onnx file.

    Its inputs must be named after features. It requires the extra `litert` or `onnx`. Every
    `policy` argument also accepts such a `path`.

    >>> policy = tl.load_policy(tl.sample("inliner-policy"))
    >>> policy(tl.load(tl.sample("inline"))[0])
    1
    """
    from ..inference.saved_policy import load_policy

    return load_policy(path)


def sample(name: str = "evict-scored") -> Path:
    """Return the path of the bundled log or file `name`, such as "inline" or "kernels.cpp".

    >>> tl.sample("inline").name
    'inline.log'
    """
    files = sorted(Path(__file__).parent.with_name("samples").iterdir())
    paths = {
        path.name if path.suffix in (".cpp", ".csv", ".yaml") else path.stem: path for path in files
    }
    if (path := paths.get(name.lower().removesuffix(".log"))) is None:
        suggestions = [f"Did you mean {match!r}?" for match in find_close_matches(name, [*paths])]
        raise UnknownNameError(
            f"No sample is named {name!r}.",
            *suggestions[:1],
            f"Available names: {', '.join(paths)}.",
        )
    return path


def slicer(array: Any) -> Slicer:
    """Return a widget that slices, highlights and dequantizes `array`. `.value` is the slice.

    >>> tl.slicer(np.zeros((2, 3))).value.shape
    (2, 3)
    """
    from ..widgets.tensor_widgets import Slicer

    return Slicer(to_tensor(array, copy=True))


def histogram(array: Any) -> Histogram:
    """Return a widget with a histogram of `array`. `.selection` masks the selected range.

    >>> widget = tl.histogram(np.arange(100))
    """
    from ..widgets.tensor_widgets import Histogram

    return Histogram(to_tensor(array, copy=True))
