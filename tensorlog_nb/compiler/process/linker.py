"""A project's link command, run on captured objects without writing to the build tree."""

import os
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from xxhash import xxh3_128_hexdigest

from ...errors import CaptureError, UsageError, WriteError
from ...text_formatting import format_count, format_list
from ..arguments import ScoreArgument
from ..cache import CompileCache, compute_digest
from .archives import ArchiveMember, is_archive, list_members
from .channel import run_compiler
from .invocation import Invocation
from .options import remove_output_options, split_linker_options
from .scores import sum_costs, validate_costs
from .sizes import measure_text_size

UNCAPTURED_TITLE = "The link has inputs that were not captured"
UNLINKED_TITLE = "The link does not use every captured module"
_OBJECT_SUFFIXES = (".o", ".obj", ".lo")


class LinkOutcome(NamedTuple):
    output_digest: str
    cost: float


class _LinkInput(NamedTuple):
    """An object or a static library among the link's arguments."""

    path: Path
    module: str | None = None
    members: Sequence[tuple[ArchiveMember, str | None]] = ()
    """For a library, each member and the captured module that replaces it, if any."""

    @property
    def modules(self) -> list[str]:
        return list(filter(None, [self.module, *(module for _, module in self.members)]))


class LinkPlan:
    """Maps the arguments of a link command to the modules that `compiles` build."""

    def __init__(
        self, argv: Sequence[str], working_directory: Path, compiles: Sequence[Invocation]
    ) -> None:
        self.invocation = Invocation(list(argv), working_directory)
        self._compile, self._module_names = compiles[0], [compile.name for compile in compiles]
        self._build_directories = {working_directory.resolve()}
        self._modules_by_path: dict[Path, str] = {}
        self._paths_by_file_name = defaultdict[str, list[Path]](list)
        for compile in compiles:
            self._build_directories.add(compile.working_directory.resolve())
            # An ml-compiler-opt corpus names each module by the relative path of its object.
            for path in working_directory / compile.name, compile.known_output:
                if path and path not in compile.sources:
                    self._modules_by_path[real_path := path.resolve()] = compile.name
                    self._paths_by_file_name[path.name].append(real_path)
        self._options = list(_join_library_options(self.invocation.options))
        self._inputs = dict(self._iter_inputs())

    @property
    def linked_modules(self) -> set[str]:
        return {module for input in self._inputs.values() for module in input.modules}

    def list_warnings(self) -> dict[str, str]:
        """Describe the inputs that no policy affects, and the modules that the link omits."""
        uncaptured_inputs, warnings = [], {}
        for input in self._inputs.values():
            if count := sum(module is None for _, module in input.members):
                total = format_count(len(input.members), "member")
                uncaptured_inputs.append(f"{input.path.name} ({count:,} of {total})")
            elif not input.modules:
                uncaptured_inputs.append(input.path.name)
        if uncaptured_inputs:
            warnings[UNCAPTURED_TITLE] = (
                f"These are linked as built, whatever the policy: {format_list(uncaptured_inputs)}."
            )
        if unlinked_names := sorted(set(self._module_names) - self.linked_modules):
            warnings[UNLINKED_TITLE] = (
                f"Their decisions cannot change the linked file: {format_list(unlinked_names)}."
            )
        return warnings

    def build_invocation(
        self, objects: Mapping[str, Path], scratch_directory: Path, cache: CompileCache
    ) -> Invocation:
        """Stage `objects`, by module name, in `scratch_directory`, and return the link of them."""
        options = list(self._options)
        for index, input in self._inputs.items():
            if input.modules:
                # Linker scripts match file names, so those are preserved.
                (path := scratch_directory / str(index) / input.path.name).parent.mkdir()
                if input.module:
                    path.symlink_to(objects[input.module])
                else:
                    self._stage_archive(path, input, objects, cache)
                options[index] = str(path)
        (output_directory := scratch_directory / "output").mkdir()
        output = output_directory / self.invocation.output.name
        options = [*remove_output_options(options, output_directory), "-o", str(output)]
        return self.invocation.with_argv([self.invocation.argv[0], *options])

    def measure_size(self, path: Path) -> int:
        return measure_text_size(path, self._compile)

    def _iter_inputs(self) -> Iterator[tuple[int, _LinkInput]]:
        directory = self.invocation.working_directory
        search_path = [directory / option[2:] for option in self._options if option[:2] == "-L"]
        is_static = not {"-static", "-static-pie"}.isdisjoint(self._options)
        for index, (previous, option) in enumerate(pairwise(["", *self._options])):
            is_static = option == "-Bstatic" or (is_static and option != "-Bdynamic")
            if option.startswith("-l"):
                path = _find_library(option[2:], search_path, is_static=is_static)
            else:
                path = None if option[:1] == "-" or previous == "-o" else directory / option
            if path is None:
                continue
            if module := self._modules_by_path.get(path.resolve()):
                yield index, _LinkInput(path, module)
            elif is_archive(path):
                members = [(member, self._match_member(member)) for member in list_members(path)]
                yield index, _LinkInput(path, members=members)
            elif path.suffix in _OBJECT_SUFFIXES:
                yield index, _LinkInput(path)

    def _match_member(self, member: ArchiveMember) -> str | None:
        """Return the module that `member` was built from. Archives store only file names."""
        path, candidates = member.path.resolve(), self._paths_by_file_name.get(member.name, [])
        if member.offset == 0 or not candidates:
            return self._modules_by_path.get(path)
        data = member.read_bytes()
        matches = [c for c in candidates if c.is_file() and c.read_bytes() == data]
        if not matches and len(set(candidates)) == 1 and not candidates[0].exists():
            # The build removed its objects. A library elsewhere may have unrelated members.
            matches = candidates * any(map(path.is_relative_to, self._build_directories))
        if not matches:
            return None
        # Identical objects of two targets are distinguished by their distance from the library.
        nearest_match = max(matches, key=lambda match: len(os.path.commonpath([match, path])))
        return self._modules_by_path[nearest_match]

    def _stage_archive(
        self, path: Path, library: _LinkInput, objects: Mapping[str, Path], cache: CompileCache
    ) -> None:
        """Create `library` at `path`. One whose objects are all unchanged comes from `cache`."""
        # The path of a cached object identifies its content.
        if not all(objects[module].is_relative_to(cache.directory) for module in library.modules):
            self._create_archive(path, library.members, objects)
            return
        key = compute_digest(
            [
                (
                    member.name,
                    objects[module] if module else xxh3_128_hexdigest(member.read_bytes()),
                )
                for member, module in library.members
            ]
        )
        if cache.touch_entry(key):
            path.symlink_to(cache.get_path(key))
            return
        self._create_archive(path, library.members, objects)
        with suppress(WriteError):
            cache.store(key, path.read_bytes())

    def _create_archive(
        self,
        path: Path,
        members: Sequence[tuple[ArchiveMember, str | None]],
        objects: Mapping[str, Path],
    ) -> None:
        if not (archiver := self._compile.find_llvm_tool("llvm-ar") or shutil.which("ar")):
            raise CaptureError(f"Rebuilding {path.name} for the link requires llvm-ar or ar.")
        names = [f"{index}/{member.name}" for index, (member, _) in enumerate(members)]
        for name, (member, module) in zip(names, members, strict=True):
            (staged_path := path.parent / name).parent.mkdir()
            if module:
                staged_path.symlink_to(objects[module])
            else:
                staged_path.write_bytes(member.read_bytes())
        run_compiler([archiver, "qcs", str(path), *names], None, path.parent)


@dataclass(frozen=True)
class Linker:
    plan: LinkPlan
    objects: Mapping[str, Path]
    """The captured object of each module."""
    score: ScoreArgument
    timeout: float | None = None
    cache: CompileCache = field(default_factory=CompileCache)

    def measure(self, replacements: Mapping[str, Path]) -> LinkOutcome:
        """Link the captured objects, with `replacements` by module name, and score the result."""
        with TemporaryDirectory(prefix="tensorlog-") as scratch:
            objects = {**self.objects, **replacements}
            invocation = self.plan.build_invocation(objects, Path(scratch), self.cache)
            run_compiler(invocation.argv, self.timeout, invocation.working_directory)
            if not (output := invocation.output).is_file():
                raise CaptureError(f"The link command {invocation.program} wrote no output.")
            digest = xxh3_128_hexdigest(output.read_bytes())
            if callable(self.score):
                return LinkOutcome(digest, sum_costs(validate_costs(self.score(output))))
            return LinkOutcome(digest, self.plan.measure_size(output))


def plan_link(
    argv: Sequence[str], directories: Sequence[Path], compiles: Sequence[Invocation]
) -> LinkPlan:
    """Return the plan for the one of `directories` in which `argv` finds the most modules."""
    plans = (LinkPlan(argv, directory, compiles) for directory in dict.fromkeys(directories))
    plan = max(plans, key=lambda plan: len(plan.linked_modules))
    if not plan.invocation.is_link:
        raise UsageError("link must be a link command, but it has an option such as -c.")
    if not plan.linked_modules:
        outputs = [str(compile.known_output or compile.name) for compile in compiles]
        raise UsageError(
            "link names no object of this project, and no static library that contains one.",
            f"The first object is {outputs[0]}. No shell runs link, so globs are not expanded, "
            "and a static library must be built first.",
        )
    return plan


def _join_library_options(options: Sequence[str]) -> Iterator[str]:
    """Yield `options` with -Wl split, and with -l and -L joined to their values."""
    remaining_options = split_linker_options(options)
    for option in remaining_options:
        if option in ("-l", "-L"):
            value = next(remaining_options, "")
            option += next(remaining_options, "") if value == "-Xlinker" else value
        yield option


def _find_library(name: str, search_path: Sequence[Path], *, is_static: bool) -> Path | None:
    suffixes = [".a"] if is_static else [".so", ".dylib", ".a"]
    file_names = [name[1:]] if name[:1] == ":" else [f"lib{name}{suffix}" for suffix in suffixes]
    paths = (directory / file_name for directory in search_path for file_name in file_names)
    return next(filter(Path.is_file, paths), None)
