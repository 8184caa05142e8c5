"""Inference sessions of LiteRT and ONNX Runtime for policies, behind one interface."""

import ctypes
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from ..arrays.spec import VARIABLE_LENGTH, Array
from ..errors import import_optional_dependency
from .model_files import ModelPort, suppress_stderr

# LiteRT aligns each tensor to this many bytes.
ALIGNMENT = 64
BATCH_ROWS = 1024


class PolicySession(Protocol):
    inputs: list[ModelPort]
    outputs: list[ModelPort]
    signature_names: dict[str, str]
    """The names under which the model's author exported its outputs, where these differ."""

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """Return the outputs for `inputs`. Every array has a row for each observation."""


class LiteRtSession:
    """Runs one observation at a time, since ml-compiler-opt fixes the batch size at 1."""

    def __init__(self, content: bytes) -> None:
        self._content, self._thread = content, threading.local()
        interpreter = self._get_interpreter()
        inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
        self.inputs, self.outputs = (
            [
                ModelPort(
                    port["name"],
                    tuple(port["shape"].tolist()),
                    np.dtype(port["dtype"]),
                    *port["quantization"],
                )
                for port in ports
            ]
            for ports in (inputs, outputs)
        )
        self._input_tensors = [port["index"] for port in inputs]
        self._output_tensors = [port["index"] for port in outputs]
        self.signature_names = {
            port["name"]: name
            for key in interpreter.get_signature_list()
            for name, port in interpreter.get_signature_runner(key).get_output_details().items()
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return LiteRtSession, (self._content,)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        interpreter = self._get_interpreter()
        output_rows: list[list[Array]] = [[] for _ in self.outputs]
        destinations = list(zip(output_rows, self._output_tensors, strict=True))
        for _ in self._set_inputs_by_row(interpreter, inputs):
            interpreter.invoke()
            for rows, tensor in destinations:
                rows.append(interpreter.get_tensor(tensor))
        return list(map(np.array, output_rows))

    def _set_inputs_by_row(self, interpreter: Any, inputs: Sequence[Array]) -> Iterator[None]:
        """Set the inputs to each row in turn, and yield after each.

        Setting dozens of tensors takes longer than running the model. If they are contiguous in
        the interpreter's memory, one copy sets them all, which halves the total time.
        """
        count, tensors = len(inputs[0]), self._input_tensors
        record_dtype = self._get_input_record_dtype(interpreter) if count > 1 else None
        if record_dtype is None:
            for row in range(count):
                for tensor, values in zip(tensors, inputs, strict=True):
                    interpreter.set_tensor(tensor, values[row, ...])
                yield
            return
        get_first_input = interpreter.tensor(int(record_dtype.names[0]))
        record_size = record_dtype.itemsize
        records = np.zeros(min(count, BATCH_ROWS), record_dtype)
        start, address_of = records.ctypes.data, ctypes.c_char.from_buffer
        for batch_start in range(0, count, BATCH_ROWS):
            rows = min(BATCH_ROWS, count - batch_start)
            for tensor, values in zip(tensors, inputs, strict=True):
                records[str(tensor)][:rows] = values[batch_start : batch_start + rows]
            for source in range(start, start + rows * record_size, record_size):
                # The address is read for each row, since invoke() may reallocate the tensors.
                _copy(ctypes.addressof(address_of(get_first_input())), source, record_size)
                yield

    def _get_input_record_dtype(self, interpreter: Any) -> Any:
        """Return the memory layout of the inputs, or None if they are not contiguous."""
        regions = sorted(
            (
                interpreter.tensor(tensor)().ctypes.data,
                str(tensor),
                np.dtype((port.dtype, port.shape)),
            )
            for tensor, port in zip(self._input_tensors, self.inputs, strict=True)
        )
        addresses, names, formats = zip(*regions, strict=True)
        aligned_sizes = [math.ceil(dtype.itemsize / ALIGNMENT) * ALIGNMENT for dtype in formats]
        if np.diff(addresses).tolist() != aligned_sizes[:-1]:
            return None
        offsets = [address - addresses[0] for address in addresses]
        return np.dtype({"names": names, "formats": formats, "offsets": offsets})

    def _get_interpreter(self) -> Any:
        """Return the current thread's interpreter."""
        if not hasattr(self._thread, "interpreter"):
            litert = import_optional_dependency("ai_edge_litert.interpreter", "litert")
            with suppress_stderr():
                interpreter = litert.Interpreter(model_content=self._content)
                interpreter.allocate_tensors()
            self._thread.interpreter = interpreter
        return self._thread.interpreter


class OnnxSession:
    def __init__(self, content: bytes, data_directory: str) -> None:
        """`data_directory` contains the model's external weights, if any."""
        onnxruntime = import_optional_dependency("onnxruntime", "onnx")
        options = onnxruntime.SessionOptions()
        # Observations are already processed in parallel, and errors are raised as exceptions.
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", data_directory
        )
        self._arguments = content, data_directory
        self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        # A classifier may also return a list of maps, which no column can store.
        self.inputs = list(map(_to_model_port, self._session.get_inputs()))
        outputs = self._session.get_outputs()
        self.outputs = [_to_model_port(port) for port in outputs if port.type.startswith("tensor(")]
        self.signature_names: dict[str, str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return OnnxSession, self._arguments

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        count, names = len(inputs[0]), [port.name for port in self.outputs]
        is_batched = all(port.shape[:1] == (VARIABLE_LENGTH,) for port in self.inputs)
        batches = []
        for start in range(0, count, step := BATCH_ROWS if is_batched else 1):
            feed = {
                port.name: values[start : start + step, 0] if is_batched else values[start, ...]
                for port, values in zip(self.inputs, inputs, strict=True)
            }
            outputs = self._session.run(names, feed)
            rows = min(step, count - start)
            batches.append(
                [
                    _insert_batch_axis(output, rows) if is_batched else output[None]
                    for output in outputs
                ]
            )
        return list(map(np.concatenate, zip(*batches, strict=True)))


# Unlike `ctypes.memmove`, this holds the GIL, since reacquiring it costs more than the copy.
_copy = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)


def _insert_batch_axis(output: Array, rows: int) -> Array:
    """Add a batch axis of length 1 to each row, as in a run with batch size 1."""
    return output.reshape(rows, 1, *output.shape[1:])


def _to_model_port(port: Any) -> ModelPort:
    dtype = port.type.removeprefix("tensor(").removesuffix(")")
    shape = tuple(length if isinstance(length, int) else VARIABLE_LENGTH for length in port.shape)
    return ModelPort(
        port.name, shape, np.dtype({"float": "float32", "string": "U"}.get(dtype, dtype))
    )
