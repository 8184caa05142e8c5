"""`print`: the values of one tensor."""

from argparse import ArgumentParser
from typing import Any

from ... import cli_shared
from ...api.log import Log
from ...armnn import format_console_text
from ...arrays.ragged import Ragged
from ...arrays.tensor import Tensor, to_tensor
from ...core.catalog import Field
from ...errors import UsageError
from ...query.ranges import Highlight, parse_quantization
from ...query.slices import evaluate_tensor_slice, parse_slice, parse_tensor_name_with_slicing
from ...render.screen import screen
from ...render.tensors.listing import check_listable
from ..arguments import add_print_tensor_arguments
from ..command import Command, CommandRequest, CommandResult


def _add_print_arguments(parser: ArgumentParser) -> None:
    add_print_tensor_arguments(parser, name_nargs="+")
    # None means all observations, so that -n -1 can mean the last.
    parser.set_defaults(number=None)
    add = parser.add_argument
    add("--dequantize", metavar="SCALE,OFFSET", help="show (stored − OFFSET) × SCALE")
    add("--axis", type=int, help="the axis, before slicing, of --dequantize [S0,S1,…],OFFSET")
    add("--format", choices=["numpy", "armnn"], type=str.lower, help="the output format")


def _run_print(request: CommandRequest) -> CommandResult:
    arguments = request.arguments
    highlight = cli_shared.parse_ranges_highlight(arguments.ranges)
    name, slicing = _parse_name_and_slicing(request)
    tensor = _resolve_tensor(request, name)
    if arguments.dequantize is not None:
        tensor = tensor.dequantize(*parse_quantization(arguments.dequantize), arguments.axis)
    if slicing:
        tensor = evaluate_tensor_slice(tensor, slicing)
    if arguments.format == "armnn":
        if arguments.write_path:
            cli_shared.save_npy(tensor, arguments.write_path)
        return CommandResult(
            format_console_text(name, tensor), lambda: _build_tensor_record(tensor, highlight)
        )
    report = cli_shared.format_tensor(
        tensor,
        np_printoptions=cli_shared.numpy_printoptions_from_screen_info({"cols": screen.columns}),
        print_all=arguments.print_all,
        highlight_options=highlight,
        include_numeric_summary=arguments.numeric_summary,
        write_path=arguments.write_path,
    )
    return CommandResult(report, lambda: _build_tensor_record(tensor, highlight))


def _parse_name_and_slicing(request: CommandRequest) -> tuple[str, str]:
    text = " ".join(request.arguments.tensor_name)
    # A feature name may itself contain brackets.
    matching_names = (
        name for name in _get_column_names(request) if text == name or text.startswith(name + "[")
    )
    if name := max(matching_names, key=len, default=""):
        return name, text[len(name) :]
    name, slicing = parse_tensor_name_with_slicing(text)
    if not slicing and "[" in name:
        parse_slice(name[name.index("[") :])
    return name, slicing


def _get_column_names(request: CommandRequest) -> list[str]:
    has_no_log = request.session and not request.arguments.log and request.session.last_log is None
    return [] if has_no_log else list(request.view.keys_by_name)


def _resolve_tensor(request: CommandRequest, name: str) -> Tensor:
    index = request.arguments.number
    variable = request.session.get_variable(name) if request.session else None
    if variable is not None and name not in _get_column_names(request):
        if isinstance(variable, Log):
            raise UsageError(f"{name} is a log.", f"Add a feature name: print {name} NAME -n 0.")
        if request.arguments.where or request.arguments.context:
            raise UsageError(f"{name} is a variable, to which --where and --context do not apply.")
        tensor = to_tensor(variable, name)
        return tensor if index is None else tensor.get_slice((index,))
    log = request.log
    if index is None:
        if isinstance(column := log[name], Ragged):
            raise UsageError(f"The shape of {name!r} varies.", "Select an observation with -n.")
        return column
    observation = log[int(index)]
    if request.view.get_key(name) is Field.SCORE:
        return to_tensor(log[[observation.position]][name][0], name)
    return observation[name]


def _build_tensor_record(tensor: Tensor, highlight: Highlight | None) -> dict[str, Any]:
    array = tensor.array
    check_listable(array.size)
    data: dict[str, Any] = {"name": tensor.name, "dtype": array.dtype.name, "shape": array.shape}
    data |= {"summary": tensor.summary().to_dict(), "values": array.tolist()}
    data |= {"highlighted": highlight.count_matches(array)} if highlight else {}
    return data | ({} if tensor.stored is None else {"stored": tensor.stored.tolist()})


PRINT = Command(
    "print", "print a tensor or a slice at full precision", _run_print, _add_print_arguments
)
