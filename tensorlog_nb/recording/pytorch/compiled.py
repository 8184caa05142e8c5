"""The code that Dynamo traces into a compiled model at a sampled step.

It is purely functional, so it works with `fullgraph=True` and CUDA graphs. The row of an output is
an extra output of the graph. The row of its gradient is returned as the gradient of an extra
input, the sink. Nothing depends on a module's identity, so equal blocks still share one graph.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._dynamo.symbolic_convert import InstructionTranslator

from ...arrays import reduction
from .interception import no_dispatch_modes, no_function_modes
from .reducers import reduce_on_device
from .tensors import to_dense_values

_TRACED_DTYPES = *reduction.FAST_DTYPES, torch.float64

_library = torch.library.Library("tensorlog_nb", "DEF")
_library.define("reduce(Tensor x, Tensor empty_row) -> Tensor", tags=[torch.Tag.flexible_layout])


def _reduce_tensor(tensor: torch.Tensor, empty_row: torch.Tensor) -> torch.Tensor:
    with no_function_modes(), no_dispatch_modes():
        values, row = to_dense_values(tensor)[0], empty_row.clone()
        if values.numel() and values.is_cpu:
            row[0] = row.new_tensor(reduction.compute_cpu_row(values))
        elif values.numel():
            reduce_on_device(values, row, 0)
    return row


_library.impl("reduce", _reduce_tensor, "CompositeExplicitAutograd")
torch.library.register_fake("tensorlog_nb::reduce", lambda _, row: torch.empty_like(row))


class _GradientProbe(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, sink_row: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(sink_row)
        # A view could not be modified in place later. Inductor removes the copy.
        return tensor.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        empty_row = context.saved_tensors[0].detach()
        return gradient, torch.ops.tensorlog_nb.reduce(gradient.detach(), empty_row)


def _probe_tensor(
    tensor: torch.Tensor, sink: torch.Tensor, index: int
) -> tuple[torch.Tensor, torch.Tensor]:
    row = torch.ops.tensorlog_nb.reduce(tensor.detach(), sink.detach()[:1])
    if tensor.requires_grad and torch.is_grad_enabled() and index < sink.shape[0]:
        tensor = _GradientProbe.apply(tensor, sink[index : index + 1])
    return tensor, row


def _is_in_outer_graph() -> bool:
    """Return False inside a checkpoint or another subgraph, where side effects are an error."""
    return InstructionTranslator.current_tx().output.current_tracer.parent is None


torch.compiler.allow_in_graph(_probe_tensor)
torch.compiler.assume_constant_result(_is_in_outer_graph)


class TraceState:
    """The inputs and outputs that the traced code shares with the backend."""

    def __init__(self) -> None:
        self.is_enabled = False
        self.sink: Any = None
        self.rows: list[torch.Tensor] = []
        self.outputs: list[tuple[nn.Module, str, int, bool]] = []
        """For each output: its module, its name's suffix, its row, and whether it is float16."""
        self.last_output: Any = None

    def trace_call(
        self, call_module: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any
    ) -> Any:
        output = call_module(module, *args, **kwargs)
        # Recording an activation function would stop Inductor from fusing it.
        if not (self.is_enabled and (module._parameters or module._modules)):
            return output
        if not _is_in_outer_graph():
            return output
        if type(output) is tuple:
            return tuple([self._trace(module, f":{i}", part) for i, part in enumerate(output)])
        return self._trace(module, "", output)

    def _trace(self, module: nn.Module, suffix: str, output: Any) -> Any:
        if type(output) is not torch.Tensor or output.dtype not in _TRACED_DTYPES:
            return output
        if output.device != self.sink.device or output.layout != torch.strided:
            return output
        if output is not self.last_output:
            output, row = _probe_tensor(output, self.sink, len(self.rows))
            self.rows.append(row)
            self.last_output = output
        self.outputs.append((module, suffix, len(self.rows) - 1, output.dtype == torch.float16))
        return output
