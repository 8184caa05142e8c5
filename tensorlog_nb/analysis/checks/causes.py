"""Describe the origin of a NaN or an infinity: an op of a dump, or a module of a watched model."""

import json
from itertools import takewhile

import numpy as np

from ...core.index import to_row_array
from ...core.index_columns import LOSS, read_index_columns
from ...core.observation import Observation
from ...core.trail import OriginEvent, Phase, TensorEvent, get_user_location
from ...core.view import View
from ...demangling import format_context_name
from ...formats.trail.writer import anonymize_path
from ...stats.layers import (
    GRADIENT_SUFFIX,
    STATISTIC_SUFFIXES,
    get_features_by_tensor,
    get_statistic_features,
)
from ...text_formatting import truncate_text

# The square of a larger number overflows in float32 and bfloat16.
SQUARE_OVERFLOW_THRESHOLD = 2.0**64
_COMPUTING_PHASES = Phase.FORWARD, Phase.BETWEEN, Phase.BACKWARD


def describe_origin(view: View, event: TensorEvent) -> tuple[str, str]:
    """Return a title, and sentences that name the step and the source line."""
    observation = view[int(np.argmax(to_row_array(view.rows) == event.row))]
    if isinstance(event, OriginEvent):
        return _describe_module_origin(observation, event)
    return _describe_op_origin(observation, event)


def format_module_name(name: str) -> str:
    """Return `name`, with a noun if it starts with an index, as in a Sequential."""
    return f"module {truncate_text(name)}" if name[:1].isdigit() else truncate_text(name)


def _describe_op_origin(observation: Observation, event: TensorEvent) -> tuple[str, str]:
    view, where = observation.view, f"observation {observation.position:,}"
    context = int(view.contexts.numbers.searchsorted(view.get_context_numbers(event.row)))
    # A dump does not number its steps, so they can be counted only in a complete context.
    if view.contexts.lengths[context] == view.contexts.full_lengths[context]:
        step = sum(
            other.row < event.row and (other.tensor, other.stack) == (event.tensor, event.stack)
            for other in view.contexts.select_by_position(context).events
            if isinstance(other, TensorEvent)
        )
        graph = truncate_text(format_context_name(observation.context))
        where = f"step {step:,} of {graph} ({where})"
    noun = "NaN" if event.nan_count else "NaN or inf"
    op_type = truncate_text(getattr(event, "op_type", ""))
    return (
        f"The first {noun} comes from op {truncate_text(event.name)}",
        f"That is a {op_type} op, in {where}{_format_source_lines(event)}.",
    )


def _describe_module_origin(observation: Observation, event: OriginEvent) -> tuple[str, str]:
    index, position = read_index_columns(observation.view), observation.position
    # In a log without a step column, the observation's id is the step.
    step = f"step {observation.id:,}" if index.steps is None else index.format_step(position)
    if step != f"step {position:,}":
        step += f" (observation {position:,})"
    title, text = _describe_phase(event, f"in {step}")
    text += f"{_format_source_lines(event)}."
    if event.phase in _COMPUTING_PHASES and not event.operation:
        text += " The operation is unknown."
    if infinity := _find_preceding_infinity(observation, event):
        if infinity.phase not in _COMPUTING_PHASES or infinity.name != event.name:
            title += f", after an infinity from {_format_source(infinity)}"
        if infinity.phase in _COMPUTING_PHASES:
            producer = truncate_text(infinity.operation) or _format_source(infinity)
            text += f" The infinity was computed in {producer}{_format_source_lines(infinity)}."
    elif event.phase is Phase.FORWARD:
        text += _describe_huge_values(observation, event)
    text += _describe_kept_tensors(observation, event)
    if index.ranks is not None:
        title += f", on rank {index.ranks[position]}"
    return f"The first {'NaN' if event.nan_count else 'infinity'} {title}", text


def _describe_phase(event: OriginEvent, step_phrase: str) -> tuple[str, str]:
    """Return the predicate of the title, and the first sentence without its source line."""
    module, tensor = format_module_name(event.name) or "the model", truncate_text(event.tensor)
    module_type, operation = truncate_text(event.module_type), truncate_text(event.operation)
    match event.phase:
        case Phase.PARAMETER:
            return f"is in {operation or tensor}", f"It was there before {module} ran {step_phrase}"
        case Phase.INPUT:
            return "comes in with the model's input", f"It reached {module} {step_phrase}"
        case Phase.LOSS if event.tensor == LOSS:
            return (
                "is in the loss",
                f"It arose outside the model {step_phrase}, before the backward call",
            )
        case Phase.LOSS:
            title = "comes from outside the model, in the loss or its gradient"
            return title, f"It was in the gradient that reached {module} {step_phrase}"
        case Phase.BUFFER:
            return (
                f"is in the buffer {tensor}",
                f"The outputs were finite when it arose {step_phrase}",
            )
        case Phase.GRADIENT:
            text = "The output gradients were finite, so it may come from another rank or pass"
            return f"is in {tensor}", f"{text}. It appeared {step_phrase}"
        case Phase.OPTIMIZER:
            title = f"comes from the optimizer, which wrote it to {tensor}"
            return title, f"{module_type or 'The optimizer'} computed it {step_phrase}"
    source, producer = module, f"That {module_type or 'module'}"
    if event.previous_module:
        previous, producer = format_module_name(event.previous_module), "That code"
        source = f"code between {previous} and {module}" if event.name else f"code after {previous}"
    title = f"comes from {'the backward pass of ' * (event.phase is Phase.BACKWARD)}{source}"
    if not operation:
        return title, f"It was first seen there {step_phrase}"
    inputs = "an infinity" if event.follows_infinity else "finite inputs"
    return title, f"{producer} computed it from {inputs}, {step_phrase}, in {operation}"


def _find_preceding_infinity(observation: Observation, event: OriginEvent) -> OriginEvent | None:
    events = observation.view.trail.get_events(observation.row)
    previous = events[events.index(event) - 1]
    return previous if event.follows_infinity and isinstance(previous, OriginEvent) else None


def _format_source(event: OriginEvent) -> str:
    if event.phase in (Phase.INPUT, Phase.LOSS):
        return f"the {event.phase}"
    if event.phase is Phase.PARAMETER:
        return truncate_text(event.operation)
    return format_module_name(event.name)


def _describe_huge_values(observation: Observation, event: OriginEvent) -> str:
    """Name an earlier layer with huge outputs, which is a likelier cause than the overflow."""
    features_by_tensor = get_features_by_tensor(observation.view)
    for name in takewhile(event.tensor.__ne__, features_by_tensor):
        # The minimum is ignored, because attention masks contain huge negative numbers.
        feature = features_by_tensor[name][STATISTIC_SUFFIXES.index("max")]
        if feature in observation and not name.endswith(GRADIENT_SUFFIX):
            maximum, module = observation.array(feature).item(), format_module_name(name)
            if SQUARE_OVERFLOW_THRESHOLD < maximum < np.inf:
                return f" Before that, values had grown to {maximum:.2g} in {module}."
    return ""


def _describe_kept_tensors(observation: Observation, event: OriginEvent) -> str:
    prefixes = tuple(event.name + suffix for suffix in (":", ".input.", ".grad_"))
    statistic_features = get_statistic_features(observation.view)
    names = [
        json.dumps(name, ensure_ascii=False)
        for name in observation
        if name not in statistic_features
        and (name.startswith(prefixes) or name in (event.name, event.tensor))
        and name != LOSS
    ]
    if not names:
        return ""
    # A NaN in a parameter, or in a call that raised, is not in the tensors that were kept.
    subject = "inputs" if all(".input." in name for name in names) else "values"
    return f" log[{observation.position}] has the {subject}, as {', '.join(names[:4])}."


def _format_source_lines(event: TensorEvent) -> str:
    """Return the user's line. For an origin in a library module, that module's line precedes it."""
    if (user_frame := get_user_location(event.stack)) is None:
        return ""
    frames = [user_frame]
    if isinstance(event, OriginEvent):
        innermost_frame = event.stack[-1]
        frames = (
            [innermost_frame, user_frame]
            if user_frame != innermost_frame
            else [*event.stack[:-3:-1]]
        )
    lines = (f"{_shorten_path(anonymize_path(frame.path))} line {frame.line}" for frame in frames)
    return ", at " + ", called from ".join(lines)


def _shorten_path(path: str) -> str:
    return truncate_text(path.rpartition("-packages/")[2][::-1])[::-1]
