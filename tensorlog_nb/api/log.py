"""The public `Log`. Each method imports its layer on the first call."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex, overload

import numpy as np

from ..arrays.spec import Array
from ..arrays.tensor import Tensor
from ..core.advisors import FEATURE_ROLES, get_roles
from ..core.catalog import Features
from ..core.contexts import Contexts, Files
from ..core.metadata import Metadata
from ..core.observation import Observation
from ..core.view import LogHandle, View
from ..errors import Problem, UsageError

if TYPE_CHECKING:
    from ..analysis.checks import Findings
    from ..analysis.description import Description
    from ..analysis.episodes import Episodes
    from ..analysis.policies.actions import Agreement, Ranking
    from ..analysis.policies.evaluation import PolicyRanking
    from ..analysis.policies.vocabulary import Vocabulary, VocabularyFit
    from ..compiler.arguments import PolicyArgument
    from ..compiler.replay.advantages import Advantages
    from ..compiler.replay.blame import Blame
    from ..compiler.replay.what_if import WhatIf
    from ..provenance import AnnotatedFile, SourceFiles
    from ..render.plots import Plots
    from ..widgets.browser import Browser


class Log(LogHandle):
    """A sequence of observations, each a set of named tensors, as returned by `tl.load`.

    `log[17]` is an `Observation`, and `log["name"]` is a `Tensor` over all the observations. A
    slice, a list of indices or a mask returns another `Log`, without reading any data.

    >>> log = tl.load(tl.sample())
    >>> len(log), log["mask"].shape, len(log[10:20])
    (352, (352, 1, 33), 10)
    """

    _view: View[Log]

    def __iter__(self) -> Iterator[Observation]:
        return iter(self._view)

    def __contains__(self, name: object) -> bool:
        return name in self._view

    # A feature whose shape varies is a `Ragged`. It is typed as `Any`, so that the usual case
    # needs no isinstance check.
    @overload
    def __getitem__(self, key: str) -> Tensor | Any: ...
    @overload
    def __getitem__(self, key: slice | Sequence[int] | Array | Tensor) -> Log: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, key: SupportsIndex) -> Observation: ...
    def __getitem__(self, key: Any) -> Any:
        item = self._view[key]
        if isinstance(item, Tensor) and key in get_roles(self._view).masked:
            item.remark = "These statistics include masked cells; log.describe() excludes them."
        return item.to_log() if isinstance(item, View) else item

    @property
    def name(self) -> str | None:
        """The raw name of the context that this log is, or None if it is not one context.

        >>> tl.load(tl.sample("inline")).contexts[0].name
        ''
        """
        return self._view.name

    @property
    def features(self) -> Features:
        """The `TensorSpec` of each feature, by name.

        >>> tl.load(tl.sample()).features["progress"].dtype
        dtype('float32')
        """
        return self._view.features

    @property
    def contexts(self) -> Contexts[Log]:
        """A log for each context, including empty ones, by index or by name.

        >>> [len(context) for context in tl.load(tl.sample("inline")).contexts]
        [65]
        """
        return self._view.contexts

    @property
    def files(self) -> Files[Log]:
        """A log for each file, by index, by path, or by name relative to the corpus root.

        >>> len(tl.load([tl.sample("evict"), tl.sample("inline")]).files["inline.log"])
        65
        """
        return self._view.files

    @property
    def scores(self) -> Array | None:
        """The recorded score of each observation, masked where it is missing, or None.

        >>> tl.load(tl.sample()).scores.shape
        (352,)
        """
        return self._view.scores

    @property
    def problems(self) -> list[Problem]:
        """The errors that prevented part of the input from being read.

        >>> tl.load(tl.sample()).problems
        []
        """
        return self._view.problems

    @property
    def metadata(self) -> Metadata:
        """The log's roles, scoring and origin. It is read-only.

        >>> tl.load(tl.sample()).metadata.scoring.direction
        'lower is better'
        """
        from ..formats.stored_metadata import copy_view_metadata

        return copy_view_metadata(self._view)

    @property
    def plot(self) -> Plots:
        """Matplotlib plots, such as `scores`, `hist`, `timeline` and `scatter`.

        >>> axes = tl.load(tl.sample()).plot.hist("liverange_size", by="action")
        """
        from ..render.plots import Plots

        return Plots(self._view)

    def context(self, name: str) -> Log:
        """Return the context with this raw or demangled `name`, or all that have the name.

        >>> len(tl.load(tl.sample("tfdbg")).context("train_step"))
        4
        """
        return self._view.contexts.select_by_name(name).to_log()

    def list_features(
        self,
        pattern: str = "",
        *,
        dtype: str = "",
        size: str = "",
        time: str = "",
        sort: str = "file",
        reverse: bool = False,
    ) -> Features:
        """Return the features that pass every given filter.

        `pattern` is part of a name, a glob or a regular expression. `dtype` is a type such as
        "float", `size` an interval of bytes such as ">1k", and `time` an interval in which the
        feature was written. `sort` is "file", "name", "type", "shape" or "size".

        >>> list(tl.load(tl.sample()).list_features("*_stage"))
        ['max_stage', 'min_stage']
        """
        from ..query.filters import filter_features, find_features_in_interval

        features = find_features_in_interval(self._view, time) if time else self.features
        return filter_features(features, pattern, dtype, size, sort, reverse)

    def with_roles(
        self,
        *,
        action: str | None = None,
        default: str | None = None,
        mask: str | None = None,
        better: Literal["lower", "higher"] | None = None,
        infinite: str | Iterable[str] | None = None,
    ) -> Log:
        """Return the log with the meaning of its features and its score set.

        `action`, `default` and `mask` name the features that contain the decision, the default
        decision and the legal choices. `better` is "lower" or "higher". `infinite` lists the names
        or globs of the tensors in which an infinity is intended.

        >>> tl.load(tl.sample()).with_roles(better="higher").metadata.scoring.better
        'higher'
        """
        if better not in (None, "lower", "higher"):
            raise UsageError(f'better must be "lower" or "higher", got {better!r}.')
        feature_roles = dict(zip(FEATURE_ROLES, (action, default, mask), strict=True))
        roles: dict[str, Any] = {
            role: name for role, name in feature_roles.items() if name is not None
        }
        for role, name in roles.items():
            if not isinstance(self._view.get_key(name), str):
                raise UsageError(f"The {role} must be a feature, but {name!r} is the score.")
        if infinite is not None:
            from ..stats.non_finite import validate_infinite_patterns

            roles["infinite"] = validate_infinite_patterns(self._view, infinite)
        return self._view.with_roles(roles | ({"better": better} if better else {})).to_log()

    def with_column(self, name: str, values: Any) -> Log:
        """Return the log with an added feature, which queries, plots and exports can use.

        `values` has a number, an array or a string for each observation, and None or a masked value
        for a missing one. `name` may replace an added column, but not a recorded one.

        >>> log = tl.load(tl.sample("inline"))
        >>> len(log.with_column("costly", log["cost_estimate"] > 100).where("costly"))
        7
        """
        return self._view.with_column(name, values).to_log()

    def with_quantization(
        self, scales: Mapping[str, tuple[float, int]] | str | PathLike[str]
    ) -> Log:
        """Return the log with the scales and offsets that `tl.diff` dequantizes with.

        `scales` maps names to `(scale, offset)`, or is a CSV file with the columns name, scale and
        offset. A stored integer represents `(stored - offset) * scale`.

        >>> log = tl.load(tl.sample("armnn-uint8")).with_quantization({"logits": (0.03125, 128)})
        >>> log.metadata.features["logits"].offset
        128
        """
        from ..formats.scales import apply_quantization

        return Log(apply_quantization(self._view, scales))

    def with_remarks(self, path: str | PathLike[str]) -> Log:
        """Return the log with the line, caller and callee of each inlining decision.

        `path` is the YAML file of remarks that clang wrote during the same compile.

        >>> tl.load(tl.sample("inline")).with_remarks(tl.sample("inline.opt.yaml"))[3].inlined
        False
        """
        from ..provenance.alignment import attach_remarks

        return Log(attach_remarks(self._view, path))

    def with_source_root(self, *directories: str | PathLike[str]) -> Log:
        """Return the log with permission to search for source files under `directories`.

        >>> log = tl.load(tl.sample("inline")).with_source_root(tl.sample().parent)
        """
        from ..provenance.files import add_source_roots

        return Log(add_source_roots(self._view, directories))

    def source(
        self,
        path: str | PathLike[str] | None = None,
        *,
        lines: str | range | None = None,
        name: str = "",
        whole_stack: bool = False,
        profile: bool | Iterable[Any] | str | PathLike[str] = False,
        time: str = "",
        duration: str = "",
        root: str | PathLike[str] | None = None,
    ) -> SourceFiles | AnnotatedFile[Log]:
        """Return the source files that contain observations, or the annotated file at `path`.

        `lines`, such as "120-140", are shown expanded. `name`, `time` and `duration` filter what is
        counted, and `whole_stack` counts at every frame. `profile` shades lines by the log's own
        times, or by records or a CSV file of them. `root` is as for `with_source_root`.

        >>> len(tl.load(tl.sample("tfdbg")).source("make_tf_dump.py")[34])
        4
        """
        from ..provenance import SourceFilter, build_source_view

        log = self if root is None else self.with_source_root(root)
        return build_source_view(
            log._view, path, lines, SourceFilter(name, whole_stack, time, duration), profile
        )

    def where(self, query: str) -> Log:
        """Select the observations for which `query`, an expression over one observation, is true.

        >>> len(tl.load(tl.sample("inline")).where("cost_estimate > 100"))
        7
        """
        from ..query import filter_view

        return Log(filter_view(self._view, query))

    def sort(self, by: str, *, descending: bool = False) -> Log:
        """Sort the observations by the query `by`, with NaNs and missing values last.

        >>> log = tl.load(tl.sample("inline")).sort("cost_estimate", descending=True)
        """
        from ..query import sort_view

        return Log(sort_view(self._view, by, descending=descending))

    def top(self, k: int, by: str) -> Log:
        """Select the `k` observations with the largest value of the query `by`, largest first.

        >>> len(tl.load(tl.sample()).top(5, "count(mask)"))
        5
        """
        from ..query import sort_view

        return Log(sort_view(self._view, by, descending=True, limit=k))

    def check(self) -> Findings[Log]:
        """Check the log's data, and return the findings with the most severe first.

        >>> tl.load(tl.sample()).check().serious[0].kind
        'nan'
        """
        from ..analysis.checks import check_view

        return check_view(self._view)

    def describe(self, quantiles: Sequence[float] = (0.25, 0.5, 0.75)) -> Description:
        """Compute exact statistics of each feature and the score. `quantiles` are from 0 to 1.

        >>> tl.load(tl.sample()).describe()["score"]["max"]
        1026.0
        """
        from ..analysis.description import describe

        return describe(self._view, np.ravel(quantiles).tolist())

    def describe_contexts(self) -> Episodes:
        """Return the step count, the score and the action balance of each context.

        >>> tl.load(tl.sample()).describe_contexts().scores.compressed().tolist()
        [547.0, 548.0, 1026.0, 612.0, 408.0, 788.0]
        """
        from ..analysis.episodes import describe_contexts

        return describe_contexts(self._view)

    def vocab(
        self,
        buckets: int = 1000,
        *,
        features: Iterable[str] | None = None,
        skip_masked: bool = False,
        unique: bool = False,
    ) -> Vocabulary:
        """Compute `buckets` exact quantiles of each of `features`, to save for ml-compiler-opt.

        Masked cells count, as they do there, unless `skip_masked`. With `unique`, each distinct
        value counts once. The default `features` are those that training buckets.

        >>> tl.load(tl.sample()).vocab(10)["progress"].shape
        (10,)
        """
        from ..analysis.policies.vocabulary import build_vocabulary

        return build_vocabulary(
            self._view, buckets, features, skip_masked=skip_masked, unique=unique
        )

    def check_vocab(
        self, vocabulary: str | PathLike[str] | Vocabulary, *, skip_masked: bool = False
    ) -> VocabularyFit:
        """Check a `vocabulary`, or a directory of .buckets files, against the log's values.

        >>> log = tl.load(tl.sample())
        >>> log.check_vocab(log.vocab(10)).missing
        []
        """
        from ..analysis.policies.vocabulary import check_vocabulary

        return check_vocabulary(self._view, vocabulary, skip_masked=skip_masked)

    def with_policy(self, policy: PolicyArgument, name: str = "policy") -> Log:
        """Return the log with a column `name` that contains `policy`'s action for each row.

        `policy` is a saved policy or its path, a function of the observation, or a built-in's name.
        A model's other outputs become columns too, such as `policy_logits`. Nothing is compiled.

        >>> log = tl.load(tl.sample("inline")).with_policy(tl.sample("inliner-policy"))
        >>> len(log.where("policy == 1"))
        36
        """
        from ..analysis.policies.evaluation import with_policy

        return Log(with_policy(self._view, policy, name))

    def agreement(self, policy: PolicyArgument = None) -> Agreement[Log]:
        """Measure how often the action equals the default, or the action of `policy` if given.

        The result has the `.rate`, and the `.disagreements` as a log.

        >>> tl.load(tl.sample("inline")).agreement("default").rate
        1.0
        """
        from ..analysis.policies.actions import compute_default_agreement, compute_policy_agreement

        return (
            compute_default_agreement(self._view)
            if policy is None
            else compute_policy_agreement(self._view, policy)
        )

    @overload
    def rank_features(self) -> Ranking: ...
    @overload
    def rank_features(self, policy: PolicyArgument) -> PolicyRanking: ...
    def rank_features(self, policy: PolicyArgument = None) -> Ranking | PolicyRanking:
        """Rank the features by their association with the action, the strongest first.

        With a `policy`, they are ranked by how often shuffling one changes the policy's action.

        >>> strongest = tl.load(tl.sample()).rank_features()[0]
        """
        from ..analysis.policies.actions import rank_features
        from ..analysis.policies.evaluation import rank_by_shuffling

        return (
            rank_features(self._view) if policy is None else rank_by_shuffling(self._view, policy)
        )

    def what_if(self, index: int | Mapping[int, Any], action: Any = None) -> WhatIf[Log]:
        """Recompile with the decision of `log[index]` changed, and return the comparison.

        Without `action`, the other action is taken. Pass `{index: action, ...}` to change several
        decisions. The log's own policy makes the later decisions if it is available, and otherwise
        the default does. The log must come from `tl.capture`, in this process or loaded with
        `trust=True`. The build tree is not modified.

        >>> log = tl.capture(["clang-22", "-Oz", "-c", tl.sample("kernels.cpp")], score="size")
        >>> log.what_if(0).divergence.step
        0
        """
        from ..compiler.replay.what_if import compute_what_if

        return compute_what_if(self._view, index, action)

    def compute_advantages(self, budget: int | None = None, *, seed: int = 0) -> Advantages[Log]:
        """Measure, for each decision, the score change of taking the other action.

        Each decision takes a compile, which is cached on disk. With `budget`, at most that many
        are run, for a uniform sample of the decisions that `seed` determines. The log must be
        trusted, as for `what_if`.

        >>> log = tl.capture(["clang-22", "-Oz", "-c", tl.sample("kernels.cpp")])
        >>> log[:1].compute_advantages()[0].change == log.what_if(0).total_change
        True
        """
        from ..compiler.replay.advantages import compute_advantages

        return compute_advantages(self._view, budget, seed)

    def blame(self, baseline: PolicyArgument = None) -> Blame[Log]:
        """Measure the score change of each departure from the default, the worst first.

        The changes sum to the total difference. Each departure requires one compile. `baseline`
        is a policy that replaces the default, and is required for eviction and priority. The
        log must come from `tl.capture`, in this process or loaded with `trust=True`.

        >>> log = tl.capture(["clang-22", "-Oz", "-c", tl.sample("kernels.cpp")], policy="never")
        >>> [entry.line for entry in log[:1].blame()]
        [20]
        """
        from ..compiler.replay.blame import compute_blame

        return compute_blame(self._view, baseline)

    def to_numpy(self) -> dict[str, Array]:
        """Return a new, contiguous array for each feature, with an entry per observation.

        >>> tl.load(tl.sample()).to_numpy()["progress"].shape
        (352, 1)
        """
        columns = self._view.read(self.features)
        return {name: columns[name] for name in self.features}

    def to_pandas(self) -> Any:
        """Return a DataFrame with a row per observation: `context`, `id`, features and `score`.

        >>> tl.load(tl.sample()).to_pandas()["score"].max().item()
        1026.0
        """
        from ..formats.tables.frames import to_pandas

        return to_pandas(self._view)

    def to_dask(self) -> Any:
        """Return a lazy Dask DataFrame with the columns of `to_pandas`.

        >>> len(tl.load(tl.sample()).to_dask())
        352
        """
        from ..formats.tables.frames import to_dask

        return to_dask(self._view)

    def to_arrow(self) -> Any:
        """Return an Arrow table with the columns of `to_pandas`. A tensor is a flat list.

        >>> tl.load(tl.sample()).to_arrow().num_rows
        352
        """
        from ..formats.tables.parquet import to_arrow

        return to_arrow(self._view)

    def save(
        self,
        path: str | PathLike[str],
        *,
        partition: str | None = None,
        baseline: Log | str | PathLike[str] | None = None,
        include_defines: bool = False,
    ) -> None:
        """Write the log and its metadata to `path`, atomically.

        The suffix selects the format: .parquet, .npz, .tfrecord, .csv, .html, or else LLVM's. With
        `partition`, which is "size" or "file", `path` becomes a Parquet directory. With a
        `baseline`, a log or its path, the score becomes ml-compiler-opt's reward against that run.
        Only LLVM's format stores the values of `-D` options, unless `include_defines` is set.

        >>> tl.load(tl.sample())[:10].save("first.parquet")
        >>> len(tl.load("first.parquet"))
        10
        """
        from ..io.saving import save_partitioned, save_view
        from ..render.report import is_report_path, save_report

        view = self._view
        if baseline is not None:
            from ..analysis.policies.rewards import with_rewards
            from ..io.loading import as_view

            view = with_rewards(view, as_view(baseline))
        if partition is not None:
            save_partitioned(view, path, partition, include_defines=include_defines)
        elif is_report_path(os.fspath(path)):
            save_report(view, path)
        else:
            save_view(view, path, include_defines=include_defines)

    def refresh(self) -> Log:
        """Reread the file in place, and return this log.

        The log gains the appended observations, or becomes the new run if the file was rewritten.
        Existing slices, results and browsers are unchanged.

        >>> len(tl.load(tl.sample()).refresh())
        352
        """
        from ..io.refresh import refresh_view

        self._view = refresh_view(self._view).view
        return self

    def browse(self, index: int = 0, *, follow: bool = False) -> Browser[Log]:
        """Return a widget that steps through the observations, starting at `index`.

        With `follow`, it updates while the file is being written.

        >>> browser = tl.load(tl.sample()).browse(40)
        >>> browser.close()
        """
        from ..widgets.browser import Browser

        return Browser(self, index, follow=follow)

    def _ipython_key_completions_(self) -> list[str]:
        return list(self.features)


load_listeners: list[Callable[[Log], None]] = []


def publish_log(view: View) -> Log:
    """Wrap `view` in a `Log`, and make that the current log of the magics."""
    log = Log(view)
    for listener in load_listeners:
        listener(log)
    return log
