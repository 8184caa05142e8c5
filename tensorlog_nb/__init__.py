"""Inspect logs of tensors. Start with `tl.load(path)`, or with `%load_tensorlog FILE`."""

import importlib
from typing import TYPE_CHECKING, Any

from .api.capture import capture, capture_bridge, step_through
from .api.functions import compare, diff, diff_models, histogram, load, load_policy, sample, slicer
from .api.log import Log
from .api.watch import Watcher, watch
from .armnn import TensorPrinter
from .arrays.ragged import Ragged
from .arrays.spec import FeatureInfo, TensorSpec
from .arrays.summary import Summary
from .arrays.tensor import Tensor
from .arrays.wrapping import Tree, tensor
from .core.catalog import Features
from .core.contexts import Contexts, Files
from .core.metadata import Metadata, Module, Scoring
from .core.observation import Observation
from .core.skipped import SkippedData
from .core.trail import Location
from .errors import (
    CaptureError,
    DamagedLogError,
    LogChangedError,
    LogNotFoundError,
    MissingExtraError,
    NonFiniteError,
    NotALogError,
    OutOfRangeError,
    Problem,
    TensorLogError,
    TensorLogWarning,
    TruncatedLogError,
    UnknownNameError,
    UnreadableError,
    UsageError,
    WriteError,
)

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from .analysis.checks import Finding as Finding
    from .analysis.checks import Findings as Findings
    from .analysis.checks import Severity as Severity
    from .analysis.comparison.many_runs import Comparisons as Comparisons
    from .analysis.comparison.two_runs import Comparison as Comparison
    from .analysis.description import Description as Description
    from .analysis.diff import Diff as Diff
    from .analysis.diff import TensorDiff as TensorDiff
    from .analysis.episodes import Episodes as Episodes
    from .analysis.model_diff import LayerDiff as LayerDiff
    from .analysis.model_diff import ModelDiff as ModelDiff
    from .analysis.policies.actions import Agreement as Agreement
    from .analysis.policies.actions import Ranking as Ranking
    from .analysis.policies.evaluation import PolicyRanking as PolicyRanking
    from .analysis.policies.vocabulary import Vocabulary as Vocabulary
    from .analysis.policies.vocabulary import VocabularyFit as VocabularyFit
    from .compiler.process.run import Run as Run
    from .compiler.replay.advantages import Advantages as Advantages
    from .compiler.replay.assembly_diff import AssemblyDiff as AssemblyDiff
    from .compiler.replay.blame import Blame as Blame
    from .compiler.replay.what_if import WhatIf as WhatIf
    from .inference.saved_policy import SavedPolicy as SavedPolicy
    from .provenance import AnnotatedFile as AnnotatedFile
    from .provenance import SourceFiles as SourceFiles
    from .recording.writer import Writer
    from .widgets.browser import Browser as Browser
    from .widgets.tensor_widgets import Histogram as Histogram
    from .widgets.tensor_widgets import Slicer as Slicer

__version__ = "0.3.0"

# These types are imported on first access, which shortens startup. Except for `Writer`, they are
# not in `__all__`, since `import *` would then load them all.
_LAZY_NAMES_BY_MODULE = {
    "analysis.policies.actions": ["Agreement", "Ranking"],
    "analysis.policies.evaluation": ["PolicyRanking"],
    "analysis.checks": ["Finding", "Findings", "Severity"],
    "analysis.comparison.two_runs": ["Comparison"],
    "analysis.description": ["Description"],
    "analysis.diff": ["Diff", "TensorDiff"],
    "analysis.model_diff": ["LayerDiff", "ModelDiff"],
    "analysis.episodes": ["Episodes"],
    "inference.saved_policy": ["SavedPolicy"],
    "analysis.comparison.many_runs": ["Comparisons"],
    "analysis.policies.vocabulary": ["Vocabulary", "VocabularyFit"],
    "provenance": ["AnnotatedFile", "SourceFiles"],
    "compiler.replay.advantages": ["Advantages"],
    "compiler.replay.assembly_diff": ["AssemblyDiff"],
    "compiler.replay.blame": ["Blame"],
    "compiler.process.run": ["Run"],
    "compiler.replay.what_if": ["WhatIf"],
    "widgets.tensor_widgets": ["Histogram", "Slicer"],
    "recording.writer": ["Writer"],
    "widgets.browser": ["Browser"],
}

__all__ = [
    "CaptureError",
    "Contexts",
    "DamagedLogError",
    "FeatureInfo",
    "Features",
    "Files",
    "Location",
    "Log",
    "LogChangedError",
    "LogNotFoundError",
    "Metadata",
    "MissingExtraError",
    "Module",
    "NonFiniteError",
    "NotALogError",
    "Observation",
    "OutOfRangeError",
    "Problem",
    "Ragged",
    "Scoring",
    "SkippedData",
    "Summary",
    "Tensor",
    "TensorLogError",
    "TensorLogWarning",
    "TensorPrinter",
    "TensorSpec",
    "Tree",
    "TruncatedLogError",
    "UnknownNameError",
    "UnreadableError",
    "UsageError",
    "Watcher",
    "WriteError",
    "Writer",
    "capture",
    "capture_bridge",
    "compare",
    "diff",
    "diff_models",
    "histogram",
    "load",
    "load_policy",
    "sample",
    "slicer",
    "step_through",
    "tensor",
    "watch",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _LAZY_NAMES_BY_MODULE.items():
            if name in names:
                return getattr(importlib.import_module(f".{module}", __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    lazy_names = (name for names in _LAZY_NAMES_BY_MODULE.values() for name in names)
    return list({*__all__, *lazy_names, "__version__"})


def load_ipython_extension(shell: InteractiveShell) -> None:
    from .cli.magics import install_extension

    install_extension(shell)


def unload_ipython_extension(shell: InteractiveShell) -> None:
    from .cli.magics import uninstall_extension

    uninstall_extension(shell)
