"""The command that compares two models."""

from argparse import ArgumentParser
from typing import Any

import numpy as np

from ...api.functions import diff_models
from ...errors import UsageError
from ..command import Command, CommandRequest, CommandResult, ExitStatus


def _add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("reference", metavar="REFERENCE", help="an .onnx or .tflite file, or a notebook's module")
    add("other", metavar="OTHER", help="the model to compare with it")
    add("inputs", metavar="INPUTS", help="a file of tensors, or a notebook's variable")
    add("--layer", metavar="NAME", help="show the errors of this layer")
    add("--json", action="store_true", help="print the result as JSON")
    add("--report", metavar="FILE", help="also save the result as an HTML page")


def _load_inputs(request: CommandRequest, source: str) -> Any:
    """Return a file's tensors: as a tuple if NumPy stored no names, or else as a dict."""
    if len(log := request.resolve_log(source)) != 1:
        raise UsageError(f"INPUTS must contain one observation, but {source} has {len(log):,}.")
    arrays = {name: np.asarray(log[0][name]) for name in log.features}
    is_unnamed = list(arrays) == [f"arr_{index}" for index in range(len(arrays))]
    return tuple(arrays.values()) if is_unnamed or source.endswith(".npy") else arrays


def _run_diff_models(request: CommandRequest) -> CommandResult:
    arguments = request.arguments

    def resolve(name: str) -> Any:
        value = request.session.get_variable(name) if request.session else None
        return name if value is None else value

    inputs = resolve(arguments.inputs)
    if isinstance(inputs, str):
        inputs = _load_inputs(request, inputs)
    diff = diff_models(resolve(arguments.reference), resolve(arguments.other), inputs)
    has_failed = diff.dominant_layer is not None or diff.is_degraded
    coverage_status = ExitStatus.CORRUPT_LOG if diff.skipped else ExitStatus.SUCCESS
    result = diff if arguments.layer is None else diff[arguments.layer]
    return CommandResult(
        result, result.to_dict, ExitStatus.SERIOUS_FINDINGS if has_failed else coverage_status
    )


DIFF_MODELS = Command(
    "diff-models",
    "find the layers that cause a model's error; exits 1 if its output is degraded",
    _run_diff_models,
    _add_arguments,
    takes_log=False,
)
