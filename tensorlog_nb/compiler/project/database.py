"""The compiles of a project, from its `compile_commands.json` or its `corpus_description.json`."""

import json
import os
import re
import shlex
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from ...errors import CaptureError, LogNotFoundError, NotALogError, UnknownNameError, UsageError
from ...storage.streams import expand_user_path, read_small_file
from ..arguments import CompilerCommand
from ..process.channel import parse_command
from ..process.invocation import COMPILER_CACHES, MIN_LLVM_VERSION, SOURCE_PATTERN, Invocation

FILE_NAMES = ("corpus_description.json", "compile_commands.json")
MAX_BYTES = 1 << 30
MAX_LLVM_VERSION = 40

type ModuleSelector = str | Iterable[str] | Callable[[str], bool] | None


class CompileCommand(NamedTuple):
    name: str
    """The module's name. For a source, its path relative to the common parent of all sources."""
    full_name: str
    """Ends in `name`, and does not change when the project gains sources."""
    source: Path
    working_directory: Path
    argv: list[str]

    def to_invocation(self) -> Invocation:
        if not self.working_directory.is_dir():
            raise CaptureError(f"Directory {self.working_directory} does not exist.")
        return Invocation(parse_command(self.argv), self.working_directory, self.name)


def find_database(command: CompilerCommand) -> Path | None:
    """Return the database file if `command` is its path or its directory, and otherwise None."""
    argv = [command] if isinstance(command, str | os.PathLike) else list(command)
    if len(argv) != 1:
        return None
    if (path := expand_user_path(argv[0])).is_dir():
        for name in FILE_NAMES:
            if (path / name).exists():
                return path / name
        raise LogNotFoundError(f"{path} contains no {' and no '.join(FILE_NAMES)}.")
    is_database = path.suffix.lower() == ".json" and (path.exists() or " " not in str(path))
    return path if is_database else None


def read_database(path: Path, compiler: str | os.PathLike[str] | None) -> list[CompileCommand]:
    """Return the compiles in `path`. `compiler`, if given, replaces the executable of each."""
    data, directory = read_small_file(path, MAX_BYTES), path.absolute().parent
    try:
        document = json.loads(data)
        is_corpus = isinstance(document, dict)
        parse = _parse_corpus_description if is_corpus else _parse_compilation_database
        compiles = parse(document, directory)
    except json.JSONDecodeError as error:
        raise NotALogError(f"{path} is not valid JSON: {error}.") from None
    except NotALogError, LogNotFoundError:
        raise
    except ValueError, LookupError, TypeError, AttributeError, RecursionError:
        raise NotALogError(
            f"{path} is neither a compilation database nor a corpus description.",
            'A database is a list of entries with "file" and with "command" or "arguments". '
            'A description is an object with a list of "modules".',
        ) from None
    if not compiles:
        raise NotALogError(f"{path} lists no module in C, C++ or LLVM IR.")
    if compiler:
        program = _resolve_program(os.path.expanduser(compiler), Path.cwd())  # noqa: PTH111 (keeps ./)
        return [compile._replace(argv=[program, *compile.argv[1:]]) for compile in compiles]
    return compiles


def select_module_names(compiles: Sequence[CompileCommand], selector: ModuleSelector) -> set[str]:
    """Return the names that `selector` matches. A pattern is a name, a directory or a glob."""
    names, selected_names = [compile.name for compile in compiles], set[str]()
    if selector is None or callable(selector):
        selected_names = set(filter(selector, names))
    elif isinstance(selector, str | Iterable):
        name_set = set(names)
        for pattern in [selector] if isinstance(selector, str) else map(str, selector):
            selected_names |= (
                {pattern} if pattern in name_set else _match_module_names(pattern, names)
            )
    else:
        raise UsageError(f"modules must be a name, a glob, a list or a function, got {selector!r}.")
    if not selected_names:
        raise UsageError("modules selects no module.")
    return selected_names


def _match_module_names(pattern: str, names: list[str]) -> set[str]:
    prefix = pattern.rstrip("/") + "/"
    if matches := {name for name in names if fnmatchcase(name, pattern) or name.startswith(prefix)}:
        return matches
    raise UnknownNameError.from_known_names("module", pattern, names)


def _parse_compilation_database(entries: list[Any], parent: Path) -> list[CompileCommand]:
    """Return the entries that generate code from C, C++ or IR, so no precompiled headers."""
    compiles, source_counts = [], Counter[Path]()
    for entry in entries:
        directory = parent / entry.get("directory", "")
        source = Path(os.path.normpath(directory / entry["file"]))
        program, *options = _validate_argv(entry.get("arguments") or shlex.split(entry["command"]))
        if Path(program).name in COMPILER_CACHES:
            program, *options = options
        if SOURCE_PATTERN.fullmatch(str(source)) and not _is_precompile(options):
            source_counts[source] += 1
            suffix = f"-{source_counts[source]}" if source_counts[source] > 1 else ""
            argv = [_resolve_program(program, directory), *options]
            full_name = _to_visible_path(source) + suffix
            compiles.append(CompileCommand("", full_name, source, directory, argv))
    root = Path(os.path.commonpath([compile.source.parent for compile in compiles] or [parent]))
    depth = len(root.parts) - 1
    return [compile._replace(name=compile.full_name.split("/", depth)[-1]) for compile in compiles]


def _is_precompile(options: list[str]) -> bool:
    languages = (b for a, b in pairwise(options) if a in ("-x", "--language"))
    language_options = (option for option in options if option.startswith(("-x", "--language=")))
    is_header = any(language.endswith("-header") for language in (*languages, *language_options))
    return is_header or not {"-emit-pch", "--precompile"}.isdisjoint(options)


def _parse_corpus_description(description: dict[str, Any], directory: Path) -> list[CompileCommand]:
    """Return each module's command, completed as ml-compiler-opt completes it."""
    override = description.get("global_command_override")
    if override == ["<UNSPECIFIED>"]:
        raise NotALogError(
            f"The corpus in {directory} has no commands.",
            'Set its global_command_override, for example to ["-c", "-O2"].',
        )
    compiles: list[CompileCommand] = []
    for name in dict.fromkeys(_validate_argv(description["modules"])):
        bitcode, index = directory / f"{name}.bc", directory / f"{name}.thinlto.bc"
        if override is None:
            text = os.fsdecode(read_small_file(directory / f"{name}.cmd", MAX_BYTES))
            # Each argument ends in NUL. An empty one may be the value of an option.
            options = text.removesuffix("\0").split("\0") if text else []
        else:
            options = [_expand_placeholders(o, bitcode, index) for o in _validate_argv(override)]
        # The first names a file of the original build, and the second is replaced below.
        dropped_prefixes = "--warning-suppression-mappings=", "-fthinlto-index="
        options = [
            *(o for o in options if not o.startswith(dropped_prefixes)),
            "-x",
            "ir",
            str(bitcode),
        ]
        if description.get("has_thinlto"):
            options += [f"-fthinlto-index={index}", "-mllvm", "-thinlto-assume-merged"]
        program = compiles[0].argv[0] if compiles else _find_clang(options)
        visible_path = _to_visible_path(PurePath(name))
        compiles.append(
            CompileCommand(visible_path, visible_path, bitcode, directory, [program, *options])
        )
    return compiles


def _expand_placeholders(option: str, bitcode: Path, index: Path) -> str:
    values = {
        "{{": "{",
        "}}": "}",
        "{context.module_full_path}": str(bitcode),
        "{context.thinlto_full_path}": str(index),
    }
    return re.sub("|".join(map(re.escape, values)), lambda match: values[match[0]], option)


def _find_clang(options: list[str]) -> str:
    """Return a clang on PATH, preferring the version whose resource directory `options` name."""
    versions = re.findall(r"\0-resource-dir\0[^\0]*/clang/(\d+)", "\0".join(options))
    names = [*(f"clang-{version}" for version in versions), "clang"]
    names += [f"clang-{version}" for version in range(MAX_LLVM_VERSION, MIN_LLVM_VERSION - 1, -1)]
    return next(filter(shutil.which, names), "clang")


def _validate_argv(value: Any) -> list[str]:
    if not isinstance(value, list) or any("\0" in str(argument) for argument in value):
        raise ValueError
    return list(map(str, value))


def _resolve_program(name: str, directory: Path) -> str:
    return str(directory / name) if os.sep in name else name


def _to_visible_path(path: PurePath) -> str:
    """Return a relative path without hidden components, which loading a directory would skip."""
    parts = path.parts[1:] if path.is_absolute() else path.parts
    return "/".join(re.sub(r"^\.", "_.", part) for part in parts)
