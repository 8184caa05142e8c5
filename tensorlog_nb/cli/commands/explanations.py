"""Commands that explain decisions by source line, by policy or by recompilation."""

from argparse import ArgumentParser, ArgumentTypeError
from typing import Any

from ...api.functions import compare
from ...api.log import Log
from ...core.view import get_view
from ..command import Command, CommandRequest, CommandResult

POLICY_HELP = "a saved policy, MODULE:FUNCTION, a built-in, or a notebook variable"


def _add_policy_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--policy", help=POLICY_HELP)


def _run_agreement(request: CommandRequest) -> CommandResult:
    result = request.log.agreement(request.resolve_policy(request.arguments.policy))
    return CommandResult(result, result.to_records)


def _run_rank(request: CommandRequest) -> CommandResult:
    result = request.log.rank_features(request.resolve_policy(request.arguments.policy))
    return CommandResult(result, result.to_records)


def _add_trust_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--trust", action="store_true", help="allow running the recorded command")


def _add_dataset_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--dataset", metavar="FILE", help="save the labeled observations to FILE")


def _get_log_with_trust(request: CommandRequest, log: Log | None = None) -> Log:
    view = get_view(request.log if log is None else log)
    return (view.with_access(is_trusted=True) if request.arguments.trust else view).to_log()


def _add_blame_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--baseline", metavar="POLICY", help=f"the baseline: {POLICY_HELP}")
    _add_dataset_argument(parser)
    _add_trust_argument(parser)


def _run_blame(request: CommandRequest) -> CommandResult:
    result = _get_log_with_trust(request).blame(request.resolve_policy(request.arguments.baseline))
    if request.arguments.dataset:
        result.to_dataset().save(request.arguments.dataset)
    return CommandResult(result, result.to_records)


def _add_what_if_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("index", type=_parse_changes, metavar="INDEX", help="a decision, or a list: 3,8=1,12=0")
    add(
        "choice",
        nargs="?",
        type=_parse_action,
        metavar="ACTION",
        help="defaults to the other action",
    )
    _add_trust_argument(parser)


def _parse_changes(text: str) -> int | dict[int, float | None]:
    try:
        if "," not in text and "=" not in text:
            return int(text)
        items = (item.partition("=") for item in text.split(","))
        return {int(index): _parse_action(action) if action else None for index, _, action in items}
    except ValueError:
        raise ArgumentTypeError(f"expected an index or INDEX[=ACTION],…, got {text!r}") from None


def _parse_action(text: str) -> float:
    try:
        return int(value) if (value := float(text)).is_integer() else value
    except ValueError:
        raise ArgumentTypeError(f"expected a number as the action, got {text!r}") from None


def _run_what_if(request: CommandRequest) -> CommandResult:
    result = _get_log_with_trust(request).what_if(request.arguments.index, request.arguments.choice)
    return CommandResult(result, result.to_dict)


def _add_advantages_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--budget", type=int, metavar="N", help="run at most N compiles")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the sample")
    _add_dataset_argument(parser)
    _add_trust_argument(parser)


def _run_advantages(request: CommandRequest) -> CommandResult:
    arguments = request.arguments
    result = _get_log_with_trust(request).compute_advantages(arguments.budget, seed=arguments.seed)
    if arguments.dataset:
        result.to_dataset().save(arguments.dataset)
    return CommandResult(result, result.to_records)


def _add_diff_assembly_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("other", metavar="OTHER", help="the capture to compare with it")
    parser.add_argument(
        "--worst", action="store_true", help="only the context that OTHER loses most"
    )
    _add_trust_argument(parser)


def _run_diff_assembly(request: CommandRequest) -> CommandResult:
    other = request.apply_common_options(request.resolve_log(request.arguments.other))
    comparison = compare(_get_log_with_trust(request), _get_log_with_trust(request, other))
    result = (comparison.worst() if request.arguments.worst else comparison).diff_assembly()
    return CommandResult(result, result.to_records)


def _add_source_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("path", nargs="?", metavar="PATH", help="a source file, or a pattern for several")
    add("-l", "--lines", metavar="A-B", help="show this line range without folding")
    add("-n", "--name", default="", metavar="PATTERN", help="only these callees or ops")
    add("--whole-stack", action="store_true", help="count every stack frame")
    add("-p", "--profile", action="store_true", help="shade lines by time")
    add("--records", metavar="FILE", help="profile records: a CSV file or a variable")
    add("--time", default="", metavar="INTERVAL", help='filter by timestamp: "[5ms, 2s)"')
    add("--duration", default="", metavar="INTERVAL", help='filter by duration: ">1ms"')


def _run_source(request: CommandRequest) -> CommandResult:
    arguments, session = request.arguments, request.session
    records: Any = session.get_variable(arguments.records) if session else None
    result = request.log.source(
        arguments.path,
        lines=arguments.lines,
        name=arguments.name,
        whole_stack=arguments.whole_stack,
        profile=(arguments.records or arguments.profile) if records is None else records,
        time=arguments.time,
        duration=arguments.duration,
    )
    return CommandResult(result, result.to_records)


AGREEMENT = Command(
    "agreement",
    "show how often the action matches the default or a policy",
    _run_agreement,
    _add_policy_argument,
)
RANK = Command(
    "rank",
    "rank features by their effect on the action or a policy",
    _run_rank,
    _add_policy_argument,
)
BLAME = Command(
    "blame", "measure the cost of each deviation from the default", _run_blame, _add_blame_arguments
)
WHAT_IF = Command(
    "what-if", "recompile with some decisions changed", _run_what_if, _add_what_if_arguments
)
ADVANTAGES = Command(
    "advantages",
    "measure the other action of each decision",
    _run_advantages,
    _add_advantages_arguments,
)
DIFF_ASSEMBLY = Command(
    "diff-assembly",
    "show the instructions that differ between two captures",
    _run_diff_assembly,
    _add_diff_assembly_arguments,
)
SOURCE = Command(
    "source", "annotate source lines with observations", _run_source, _add_source_arguments
)
