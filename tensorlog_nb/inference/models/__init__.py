"""Runners for the models that `tl.diff_models` accepts."""

import os
import sys
from typing import Any

from ...errors import TensorLogError, UsageError
from ...storage.streams import expand_user_path, open_binary_input
from ..model_files import detect_model_format, format_runtime_error
from .litert_graph import LiteRtRunner
from .onnx_graph import OnnxRunner
from .runner import ModelRunner


def create_runner(model: Any, parameter: str) -> ModelRunner:
    """Return a runner for `model`, which the user passed as `parameter`."""
    torch = sys.modules.get("torch")
    if torch and isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        from .torch_module import TorchRunner

        return TorchRunner(model if isinstance(model, torch.nn.Module) else model.module())
    if not isinstance(model, str | os.PathLike):
        raise UsageError(
            f"{parameter} must be a PyTorch module or the path of an .onnx or .tflite file, "
            f"got {type(model).__name__}."
        )
    path = expand_user_path(model)
    with open_binary_input(path) as file:
        model_format = detect_model_format(path.name, file.read(8))
    try:
        return (OnnxRunner if model_format == "onnx" else LiteRtRunner)(path)
    except TensorLogError:
        raise
    except Exception as error:  # Parsers of corrupt files raise errors of many types.
        raise UsageError(f"{path.name} cannot be loaded: {format_runtime_error(error)}") from None
