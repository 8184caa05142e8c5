"""Replacing attributes of PyTorch for a time, and hiding the recorder's own operations."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import eval_frame

# Together these hide operations from the user's modes. They are not combined in a Python context
# manager, because an interrupt inside it could leave one of them active.
no_function_modes = torch._C.DisableTorchFunction
no_dispatch_modes = torch._C._DisableTorchDispatch

replaying_threads: set[int] = set()

_ORIGINAL = "_tensorlog_original"
_IS_REMOVED = "_tensorlog_is_removed"


def patch_function(owner: Any, name: str, wrapper: Any) -> Callable[[], None]:
    """Replace `owner.name` with `wrapper`, and return a function that restores it.

    Patches may be removed in any order. One that is covered by a later patch stays in the chain
    until that is removed, so `wrapper` must pass calls through once its watcher is closed.
    """

    def restore() -> None:
        setattr(wrapper, _IS_REMOVED, True)
        while getattr(current := getattr(owner, name), _IS_REMOVED, False):
            setattr(owner, name, getattr(current, _ORIGINAL))

    setattr(wrapper, _ORIGINAL, getattr(owner, name))
    setattr(wrapper, _IS_REMOVED, False)
    setattr(owner, name, wrapper)
    return restore


def get_unpatched(function: Any) -> Any:
    """Return the function under all patches of `patch_function`."""
    while hasattr(function, _ORIGINAL):
        function = getattr(function, _ORIGINAL)
    return function


def skip_frame[F: Callable[..., Any]](function: F) -> F:
    """Stop Dynamo from compiling `function` as a frame. Its callees are still compiled."""
    return _set_callee_action(function, eval_frame._FrameAction.DEFAULT)


def skip_frame_and_callees[F: Callable[..., Any]](function: F) -> F:
    """Like `torch.compiler.disable`, but with no cost per call."""
    return _set_callee_action(function, eval_frame._FrameAction.SKIP)


def _set_callee_action[F: Callable[..., Any]](function: F, action: Any) -> F:
    strategy = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, action)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def is_capturing() -> bool:
    """Return whether operations are being traced, captured or replayed."""
    return bool(
        threading.get_ident() in replaying_threads
        or torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def can_receive_gradient() -> bool:
    """Return whether gradients are enabled, or a reentrant checkpoint has disabled them."""
    # Forward-mode differentiation is disabled in the `forward` of an autograd function.
    is_in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return bool(torch.is_grad_enabled() or is_in_function)
