"""Commands for whole corpora: `files` and `vocab`."""

from argparse import ArgumentParser

from ...errors import UsageError
from ...render.display import RenderedOutput, render_elements
from ...render.elements import Hints
from ..command import Command, CommandRequest, CommandResult, ExitStatus


def _run_files(request: CommandRequest) -> CommandResult:
    return CommandResult(request.log.files, request.log.files.to_records)


def _add_vocab_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--out", metavar="DIRECTORY", help="write the .buckets files to DIRECTORY")
    add("--against", metavar="DIRECTORY", help="check an existing vocabulary instead")
    add("--buckets", type=int, default=1000, metavar="N", help="edges per feature; 1000 by default")
    add("--feature", action="append", metavar="NAME", help="only this feature; repeatable")
    add("--skip-masked", action="store_true", help="exclude the values of illegal candidates")
    add("--unique", action="store_true", help="count each distinct value once")


def _run_vocab(request: CommandRequest) -> CommandResult:
    arguments, log = request.arguments, request.log
    if arguments.against:
        if arguments.out or arguments.feature or arguments.unique:
            raise UsageError("--against cannot be combined with --out, --feature or --unique.")
        fit = log.check_vocab(arguments.against, skip_masked=arguments.skip_masked)
        return CommandResult(
            fit, fit.to_dict, ExitStatus.SERIOUS_FINDINGS if fit.missing else ExitStatus.SUCCESS
        )
    vocabulary = log.vocab(
        arguments.buckets,
        features=arguments.feature,
        skip_masked=arguments.skip_masked,
        unique=arguments.unique,
    )
    if arguments.out:
        vocabulary.save(arguments.out)
    elif request.session:
        return CommandResult(vocabulary, vocabulary.to_records)
    hints = (
        Hints("Saved in", [arguments.out])
        if arguments.out
        else Hints("To save it, add", ["-o DIRECTORY"])
    )
    return CommandResult(
        RenderedOutput([*render_elements(vocabulary)[:-1], hints]),
        vocabulary.to_records,
        report_source=vocabulary,
    )


FILES = Command("files", "list the files of a corpus", _run_files)
VOCAB = Command(
    "vocab", "build or check ml-compiler-opt's .buckets files", _run_vocab, _add_vocab_arguments
)
