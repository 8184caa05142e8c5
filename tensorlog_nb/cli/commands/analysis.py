"""Commands that analyze a log or compare it with others."""

from argparse import ArgumentParser
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...api.functions import compare, diff
from ...api.log import Log
from ...core.view import get_view
from ...render.display import RenderedOutput
from ...render.results.collections import render_observations
from ..command import Command, CommandRequest, CommandResult, ExitStatus

if TYPE_CHECKING:
    from ...arrays.result import TabularResult


def _make_table_handler(
    analyze: Callable[[Log], TabularResult],
) -> Callable[[CommandRequest], CommandResult]:
    return lambda request: CommandResult(result := analyze(request.log), result.to_records)


def _run_check(request: CommandRequest) -> CommandResult:
    findings = request.log.check()
    return CommandResult(findings, findings.to_records, _get_verdict_status(not findings.serious))


def _add_where_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("query", nargs="*", metavar="QUERY", help='such as "cost_estimate > 100"')
    add("--sort", metavar="QUERY", help="sort by QUERY, ascending")
    add("-r", "--reverse", action="store_true", help="sort descending")
    add("--top", type=int, metavar="K", help="only the K largest by --sort, or the first K")


def _run_where(request: CommandRequest) -> CommandResult:
    from ...query import Query

    arguments, log = request.arguments, request.log
    if query := " ".join(arguments.query):
        log = log.where(query)
    if arguments.sort and arguments.top is not None:
        log = log.top(arguments.top, arguments.sort)
    elif arguments.sort:
        log = log.sort(arguments.sort, descending=arguments.reverse)
    elif arguments.top is not None:
        log = log[: max(0, arguments.top)]
    view = get_view(log)
    query_keys = [
        key for text in (query, arguments.sort) if text for key in Query(text, view).keys.values()
    ]
    keys = [key for key in dict.fromkeys(query_keys) if key in view.names_by_key]
    output = (
        log if request.session else RenderedOutput(render_observations(view, keys, arguments.top))
    )
    return CommandResult(
        output,
        lambda: [_build_observation_record(observation, keys) for observation in log],
        report_source=log,
    )


def _build_observation_record(observation: Any, keys: list[Any]) -> dict[str, Any]:
    values = {key: observation.array(key) for key in keys if key in observation}
    identity = {
        "index": observation.row,
        "context": observation.context,
        "id": observation.id,
        "file": observation.file,
    }
    return identity | {"score": observation.score, "features": values}


def _add_compare_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("others", nargs="+", metavar="OTHER", help="the logs to compare with it")


def _run_compare(request: CommandRequest) -> CommandResult:
    first, names = request.log, request.arguments.others
    other_logs = [request.apply_common_options(request.resolve_log(name)) for name in names]
    result = (
        compare(first, other_logs[0]) if len(other_logs) == 1 else compare([first, *other_logs])
    )
    return CommandResult(result, result.to_dict)


def _add_diff_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("other", metavar="OTHER", help="the tensors to compare with this reference")
    add("--rtol", type=float, help="the relative tolerance: 1e-5, or 0 for integers")
    add("--atol", type=float, help="the absolute tolerance: 1e-8, or 0 for integers")
    add("--quantization", metavar="FILE", help="a CSV file of OTHER's scales and offsets")
    add("--reference-quantization", metavar="FILE", help="a CSV file of the reference's scales")
    add("--tensor", metavar="NAME", help="show both versions of NAME and their difference")


def _run_diff(request: CommandRequest) -> CommandResult:
    arguments, reference = request.arguments, request.log
    other = request.apply_common_options(request.resolve_log(arguments.other))
    if arguments.reference_quantization:
        reference = reference.with_quantization(arguments.reference_quantization)
    if arguments.quantization:
        other = other.with_quantization(arguments.quantization)
    result = diff(reference, other, rtol=arguments.rtol, atol=arguments.atol)
    if arguments.tensor is None:
        return CommandResult(result, result.to_dict, _get_verdict_status(result.matches))
    tensor_diff = result[arguments.tensor]
    return CommandResult(
        tensor_diff, tensor_diff.to_dict, _get_verdict_status(not tensor_diff.errors.mismatched)
    )


def _get_verdict_status(has_passed: bool) -> ExitStatus:
    return ExitStatus.SUCCESS if has_passed else ExitStatus.SERIOUS_FINDINGS


CHECK = Command("check", "check the data; exits 1 if a finding is serious", _run_check)
WHERE = Command(
    "where", "select the observations that match a query", _run_where, _add_where_arguments
)
DESCRIBE = Command(
    "describe", "show statistics and quartiles per feature", _make_table_handler(Log.describe)
)
CONTEXTS = Command(
    "contexts",
    "show step count, score and action balance per context",
    _make_table_handler(Log.describe_contexts),
)
COMPARE = Command(
    "compare", "compare runs: scores, divergence and drift", _run_compare, _add_compare_arguments
)
DIFF = Command(
    "diff", "compare tensors element-wise; exits 1 on a mismatch", _run_diff, _add_diff_arguments
)
