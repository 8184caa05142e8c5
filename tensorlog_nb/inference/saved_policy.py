"""Saved policies: locating the model file, and converting features to its inputs."""

import hashlib
import json
import math
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays.result import Displayable
from ..arrays.spec import VARIABLE_LENGTH, Array
from ..arrays.summary import is_real
from ..core.advisors import ADVISORS
from ..core.observation import Observation
from ..errors import MissingExtraError, TensorLogWarning, UsageError
from ..redaction import redact_home
from ..storage.streams import expand_user_path, read_small_file
from ..text_formatting import find_close_matches, format_list
from .model_files import ModelPort, NotAModelError, detect_model_format, format_runtime_error
from .sessions import LiteRtSession, OnnxSession, PolicySession

# The size limit of both file formats.
MAX_BYTES = 2 << 30
MODEL_FILE, OUTPUT_SPEC = "model.tflite", "output_spec.json"
# TF-Agents passes these to every policy, and LLVM leaves them at 0.
TIME_STEP_INPUTS = ("step_type", "discount", "reward")
MODEL_SELECTOR = "model_selector"
ACTION = "action"


@dataclass(frozen=True, repr=False, eq=False)
class SavedPolicy(Displayable):
    """A trained model from `tl.load_policy`. Called with an observation, it returns an action.

    `features` names the features that it reads, and `further_outputs` its outputs besides the
    action. `name` is the path that it was loaded from.

    >>> policy = tl.load_policy(tl.sample("inliner-policy"))
    >>> policy(tl.load(tl.sample("inline"))[0]), len(policy.features)
    (1, 35)
    """

    name: str
    runtime: PolicySession
    outputs: Mapping[str, int]
    """The index of each of the model's outputs by name. The action is first."""
    identity: str
    """The resolved path of the model file, and any selector. It is the same for every spelling."""
    model_selector: str | None = None
    """For a model that combines several policies, the name of the one to run."""

    @cached_property
    def inputs(self) -> dict[str, ModelPort]:
        """The model's inputs, by the names of the features that they take."""
        return {_to_feature_name(port.name): port for port in self.runtime.inputs}

    @cached_property
    def features(self) -> list[str]:
        """The features that the model reads, in alphabetical order."""
        return sorted(
            name for name in self.inputs if name not in (*TIME_STEP_INPUTS, MODEL_SELECTOR)
        )

    @property
    def further_outputs(self) -> list[str]:
        """The names of the outputs besides the action, such as logits."""
        return list(self.outputs)[1:]

    def __call__(self, observation: Observation) -> Any:
        return self.answer(observation)[ACTION].item()

    def answer(self, observation: Observation) -> dict[str, Array]:
        """Return every output for one `observation`: the "action", and then the others by name.

        >>> policy = tl.load_policy(tl.sample("inliner-policy"))
        >>> policy.answer(tl.load(tl.sample("inline"))[0])
        {'action': array(1)}
        """
        self.require_features(observation.specs)
        columns = {name: observation.array(name)[None] for name in self.features}
        return {name: rows[0, ...] for name, rows in self.answers(columns, 1).items()}

    def answers(self, columns: Mapping[Any, Array], count: int) -> dict[str, Array]:
        """Return the outputs for `count` observations, from `columns` that have a row for each."""
        inputs = [
            self._convert_input(name, port, columns, count) for name, port in self.inputs.items()
        ]
        try:
            results = self.runtime.run(inputs)
        except Exception as error:  # ONNX Runtime's errors have no other base class.
            raise UsageError(
                f"The policy {self.name} failed: {format_runtime_error(error)}"
            ) from None
        outputs = {
            name: _remove_batch_axis(_dequantize(results[index], self.runtime.outputs[index]))
            for name, index in self.outputs.items()
        }
        if scale := self.runtime.outputs[self.outputs[ACTION]].scale:
            outputs[ACTION] = _round_quantized_actions(outputs[ACTION], scale)
        if outputs[ACTION].size != count:
            raise UsageError(
                f"The policy {self.name} returns {outputs[ACTION].size // count} numbers for a "
                "decision, but an action is one number.",
                "If they are logits, export the model with an argmax after them.",
            )
        return outputs | {ACTION: outputs[ACTION].reshape(count)}

    def require_features(self, available: Mapping[Any, Any]) -> None:
        """Raise an error that names the `features` that are missing from `available`."""
        if missing_names := [name for name in self.features if name not in available]:
            close_matches = find_close_matches(
                missing_names[0], [name for name in available if isinstance(name, str)]
            )
            raise UsageError(
                f"The policy {self.name} reads features that these observations lack: "
                f"{format_list(missing_names, limit=5)}.",
                f"The closest match is {close_matches[0]}."
                if close_matches and len(missing_names) == 1
                else "It may be for another advisor, or for another version of LLVM.",
                "Each input of a model must be named after a feature.",
            )

    def _convert_input(
        self, name: str, port: ModelPort, columns: Mapping[Any, Array], count: int
    ) -> Array:
        """Return a column in the dtype and shape of `port`. Only axes of length 1 may differ."""
        if name == MODEL_SELECTOR and self.model_selector is not None:
            values = np.tile(_encode_selector(self.model_selector), (count, 1)).astype(port.dtype)
        elif name in (*TIME_STEP_INPUTS, MODEL_SELECTOR):
            return np.full((count, *map(abs, port.shape)), port.zero_point, port.dtype)
        else:
            values = np.asarray(columns[name])
        shape = _resolve_input_shape(port.shape, values.shape[1:])
        if shape is None or values.dtype == object:
            raise UsageError(
                f"The policy {self.name} expects {name} with shape {list(port.shape)}, "
                f"got {list(values.shape[1:]) or 'a variable shape'}."
            )
        if port.scale:
            return _quantize(values, port).reshape(count, *shape)
        with np.errstate(all="ignore"):
            converted_values = values.astype(port.dtype, order="C", copy=False)
        if (
            converted_values is not values
            and port.dtype.kind != "f"
            and (converted_values != values).any()
        ):
            raise UsageError(
                f"The policy {self.name} expects {name} as {port.dtype}, "
                f"which cannot represent its {values.dtype} values."
            )
        return converted_values.reshape(count, *shape)


def load_policy(path: str | PathLike[str]) -> SavedPolicy:
    given_path, model_selector = _split_selector(os.fspath(path))
    file = _find_model_file(expand_user_path(given_path))
    name, content = redact_home(os.fspath(path).rstrip(os.sep)), read_small_file(file, MAX_BYTES)
    runtime = _create_session(name, content, file)
    ports = runtime.inputs + runtime.outputs
    if not (
        runtime.inputs and runtime.outputs and all(is_real(port.dtype) for port in runtime.inputs)
    ):
        signature = format_list([f"{port.name} ({port.dtype})" for port in ports])
        raise UsageError(
            f"{name} is not a policy, since a policy takes numbers and returns one.",
            f"Its inputs and outputs are {signature}.",
        )
    outputs = _get_output_indices(runtime, file)
    policy = SavedPolicy(name, runtime, outputs, identify_model(os.fspath(path)), model_selector)
    if model_selector is not None and MODEL_SELECTOR not in policy.inputs:
        raise UsageError(f"{name} selects a policy, but the model has no input {MODEL_SELECTOR}.")
    if model_selector is None and MODEL_SELECTOR in policy.inputs:
        message = (
            f"{name} gets zeros as its {MODEL_SELECTOR}. To select a policy, pass {name}#NAME."
        )
        warnings.warn(message, TensorLogWarning, stacklevel=3)
    return policy


def identify_model(path: str) -> str:
    """Return a string that is equal for all spellings of the policy at `path`."""
    path, model_selector = _split_selector(path)
    file = redact_home(str(_find_model_file(expand_user_path(path)).resolve()))
    return file if model_selector is None else f"{file}#{model_selector}"


def _split_selector(path: str) -> tuple[str, str | None]:
    """Split `PATH#NAME`, unless a file has that whole name."""
    prefix, separator, model_selector = path.rpartition("#")
    if separator and not expand_user_path(path).exists() and expand_user_path(prefix).exists():
        return prefix, model_selector
    return path, None


def _encode_selector(name: str) -> Array:
    """Return the high and low halves of the MD5 digest of `name`, as LLVM passes them."""
    digest = hashlib.md5(name.encode(), usedforsecurity=False).digest()
    return np.frombuffer(digest, "<u8")[::-1]


def _quantize(values: Array, port: ModelPort) -> Array:
    """Round half away from zero and saturate, as LiteRT's own quantize operator does."""
    steps, limits = np.nan_to_num(values / np.float64(port.scale)), np.iinfo(port.dtype)
    rounded_steps = np.trunc(steps + np.copysign(0.5, steps)) + port.zero_point
    quantized_values: Array = rounded_steps.clip(limits.min, limits.max).astype(
        port.dtype, order="C"
    )
    return quantized_values


def _dequantize(values: Array, port: ModelPort) -> Array:
    if not port.scale:
        return values
    return (values.astype(np.float32) - port.zero_point) * np.float32(port.scale)


def _round_quantized_actions(actions: Array, scale: float) -> Array:
    """Round each action that is within one quantization step of an integer, such as 255/256."""
    rounded_actions = actions.round()
    is_integer = np.abs(actions - rounded_actions) <= scale
    return (
        rounded_actions.astype(np.int64)
        if is_integer.all()
        else np.where(is_integer, rounded_actions, actions)
    )


def _find_model_file(path: Path) -> Path:
    """Return the model file at `path`, in that directory, or in its `saved_policy`."""
    if not os.path.isdir(path):  # noqa: PTH112 (pathlib raises on an invalid name)
        return path
    for directory in path, path / "saved_policy":
        if (directory / MODEL_FILE).exists():
            return directory / MODEL_FILE
        if (directory / "saved_model.pb").exists():
            raise UsageError(
                f"{redact_home(str(directory))} contains only a SavedModel, which needs "
                "TensorFlow.",
                f"Convert it to {MODEL_FILE} with convert_mlgo_model of ml-compiler-opt's "
                "policy_saver, or with tf.lite.TFLiteConverter.",
            )
    models = sorted([*path.glob("*.tflite"), *path.glob("*.onnx"), *path.glob(f"*/{MODEL_FILE}")])
    if len(models) != 1:
        names = format_list([str(model.relative_to(path)) for model in models])
        raise NotAModelError(
            f"{redact_home(str(path))} is not a policy directory, since it has no {MODEL_FILE}.",
            f"Pass one of its files: {names}." if models else "Pass a .tflite or an .onnx file.",
        )
    return models[0]


def _create_session(name: str, content: bytes, file: Path) -> PolicySession:
    is_litert = detect_model_format(name, content) == "litert"
    try:
        return (
            LiteRtSession(content)
            if is_litert
            else OnnxSession(content, str(file.absolute().parent))
        )
    except MissingExtraError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no other base class.
        if operation := re.search(r"custom op: (Random\w+|Multinomial)", str(error)):
            raise UsageError(
                f"{name} samples actions with the op {operation[1]}, which LiteRT lacks.",
                "ml-compiler-opt saves such a policy as saved_collect_policy. "
                "Use the sibling directory saved_policy.",
            ) from None
        raise UsageError(f"{name} cannot be loaded: {format_runtime_error(error)}") from None


def _get_output_indices(runtime: PolicySession, file: Path) -> dict[str, int]:
    """Return the index of each output by name, with the action first.

    As for LLVM, the action is the first output in `output_spec.json`.
    Without that file, it is the output with an action's name, or else the first integer.
    """
    ports, logging_names = runtime.outputs, _read_logging_names(file)
    names = [
        logging_names.get(port.name) or runtime.signature_names.get(port.name, port.name)
        for port in ports
    ]
    actions = [*list(logging_names.values())[:1], *(advisor.action for advisor in ADVISORS), ACTION]
    named_indices = [names.index(action) for action in actions if action in names]
    integer_indices = [
        index for index, port in enumerate(ports) if port.dtype.kind in "iub" and not port.scale
    ]
    action = [*named_indices, *integer_indices, 0][0]
    further_indices = [
        index for index, port in enumerate(ports) if index != action and is_real(port.dtype)
    ]
    return {ACTION: action} | {
        f"output_{index}" if names[index] == ACTION else re.sub(r"\W+", "_", names[index]): index
        for index in further_indices
    }


def _read_logging_names(file: Path) -> dict[str, str]:
    """Return the logging name of each output tensor in `output_spec.json`."""
    spec = file.with_name(OUTPUT_SPEC)
    if file.name != MODEL_FILE or not spec.exists():
        return {}
    try:
        return {
            "{name}:{port}".format_map(output["tensor_spec"]): str(output["logging_name"])
            for output in json.loads(read_small_file(spec, MAX_BYTES))
        }
    except ValueError, KeyError, TypeError, RecursionError:
        raise UsageError(
            f"{redact_home(str(spec))} is invalid.",
            "It must be a JSON list with a logging_name and a tensor_spec for each output.",
        ) from None


def _to_feature_name(input_name: str) -> str:
    """Remove the signature prefix and the port suffix that TensorFlow adds to an input name."""
    name, port = re.subn(r":\d+$", "", input_name)
    return re.sub(r"^(action|serving_default)_", "", name) if port else name


def _resolve_input_shape(
    expected: tuple[int, ...], actual: tuple[int, ...]
) -> tuple[int, ...] | None:
    """Return `expected` with its dynamic axes resolved, or None if `actual` is incompatible."""
    shape = list(map(abs, expected))
    dynamic_axes = [
        axis for axis, length in enumerate(expected) if axis and length == VARIABLE_LENGTH
    ]
    if dynamic_axes:
        shape[dynamic_axes[-1]] = math.prod(actual) // max(1, math.prod(shape))
    is_compatible = [length for length in shape if length != 1] == [
        length for length in actual if length != 1
    ]
    return tuple(shape) if is_compatible else None


def _remove_batch_axis(rows: Array) -> Array:
    return rows[:, 0] if rows.ndim > 2 and rows.shape[1] == 1 else rows
