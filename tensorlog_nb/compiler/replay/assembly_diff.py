"""`comparison.diff_assembly()`: the instructions that differ between two captures, by function."""

import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ...analysis.comparison.two_runs import Comparison
from ...arrays.result import ListResult
from ...core.view import View
from ...demangling import demangle_symbol
from ...errors import CaptureError, UsageError
from ...runtime.jobs import run_jobs
from ..process.compilation import run_unlogged
from ..process.scores import list_compiled_functions, read_allocator_statistics
from ..process.sizes import to_function_name
from .recompilation import (
    Recompiler,
    get_module_advisor,
    get_whole_module,
    make_invocation,
    require_trust,
)

_FUNCTION_START = re.compile(r"(\S+) -- Begin function (.*)")
# Local labels contain the index of their function, which shifts when another function is removed.
_FUNCTION_INDEX = re.compile(r"(?<![\w$])(\.?L(?:BB|CPI|JTI))\d+_")
_BLOCK_LABEL = re.compile(r"\.?LBB_\d+:")
_BLOCK_REFERENCE = re.compile(r"(?<![\w$])LBB_\d+\b")
_STACK_COMMENT = re.compile(r"\b(?:Folded )?(?:Spill|Reload)\b")


class FunctionDiff(NamedTuple):
    """One function in runs `a` and `b`. A size is None if that run has no such function."""

    name: str
    module: str
    size_a: int | None
    size_b: int | None
    spills_a: int
    spills_b: int
    reloads_a: int
    reloads_b: int
    copies_a: int
    copies_b: int
    diff: str
    """A unified diff of the instructions, without file headers."""

    @property
    def change(self) -> int:
        return (self.size_b or 0) - (self.size_a or 0)


@dataclass(frozen=True, repr=False, eq=False)
class AssemblyDiff(ListResult[FunctionDiff]):
    """The functions whose instructions differ between two runs, the largest growth first.

    An entry has the function's `name`, its `diff`, and for each run its size and the register
    allocator's counts of spills, reloads and copies, as in `size_a` and `spills_b`.

    >>> command = ["clang-22", "-O2", "-c", tl.sample("kernels.cpp")]
    >>> logs = [tl.capture(command, "evict", policy=p, score="size") for p in (None, "last-legal")]
    >>> len(tl.compare(*logs).worst().diff_assembly())
    1
    """

    views: tuple[View, View]
    entries: list[FunctionDiff]
    function_count: int
    """The number of functions that were compared."""


class _ModuleAssembly(NamedTuple):
    instructions: dict[str, list[str]]
    sizes: dict[str, int]
    statistics: dict[str, Counter[str]]


def diff_assembly(comparison: Comparison) -> AssemblyDiff:
    views = comparison.views
    for view in views:
        require_trust(view, view.modules)
    contexts_by_files = defaultdict[tuple[int, int], set[str]](set)
    for left, right in comparison.alignment.pairs.tolist():
        files = (
            int(views[0].contexts.file_numbers[left]),
            int(views[1].contexts.file_numbers[right]),
        )
        contexts_by_files[files].add(views[0].contexts.names[left])
    if not contexts_by_files:
        raise UsageError("The two runs have no context in common, so there is no code to compare.")
    recompilers = [
        Recompiler.from_view(get_whole_module(view, number))
        for files in contexts_by_files
        for view, number in zip(views, files, strict=True)
    ]
    client = views[1].access.executor.client
    listings = run_jobs("Compiling", _compile_to_assembly, recompilers, client=client)
    entries, function_count = list[FunctionDiff](), 0
    for pair_index, context_names in enumerate(contexts_by_files.values()):
        a, b = listings[2 * pair_index : 2 * pair_index + 2]
        module = recompilers[2 * pair_index].module
        is_function = get_module_advisor(module).per_function
        names = [
            n for n in a.instructions | b.instructions if not is_function or n in context_names
        ]
        function_count += len(names)
        entries += filter(None, (_diff_function(name, module.name, a, b) for name in names))
    entries.sort(key=lambda entry: (-entry.change, entry.module, entry.name))
    return AssemblyDiff(views, entries, function_count)


def _compile_to_assembly(recompiler: Recompiler) -> _ModuleAssembly:
    """Verify that the module reproduces its recorded output, and compile it again to assembly."""
    if make_invocation(recompiler.module).is_link:
        raise UsageError(
            f"diff_assembly requires compile commands, but {recompiler.module.name} is a link.",
            "Capture the project's compiles without -flto, and pass the link command as link.",
        )
    policy = recompiler.output_policy
    _, outcome, sizes = recompiler.capture(policy, aliases=True)
    recompiler.check_reproduced(policy, outcome)
    with recompiler.open_invocation() as invocation:
        settings = recompiler.settings._replace(score="spills")
        with run_unlogged(invocation.with_assembly_output(), policy, settings) as result:
            statistics = read_allocator_statistics(result.remarks_path)
            compiled_names = set(list_compiled_functions(result.remarks_path))
        text = invocation.output.read_text("utf-8", "replace")
    instructions = _parse_functions(text.splitlines())
    if compiled_names and not instructions:
        raise CaptureError(f"The command of {recompiler.module.name} wrote no assembly.")
    return _ModuleAssembly(instructions, sizes, statistics)


def _parse_functions(lines: Iterable[str]) -> dict[str, list[str]]:
    """Return each function's instructions and block labels, without directives or comments."""
    functions, comment_marker = defaultdict[str, list[str]](list), ""
    current: list[str] | None = None
    for line in lines:
        if start := _FUNCTION_START.search(line):
            comment_marker, current = start[1], functions[to_function_name(start[2])]
        elif line.endswith("-- End function"):
            current = None
        elif current is not None:
            code, _, comment = f"{line} ".partition(f"{comment_marker} ")
            code = _FUNCTION_INDEX.sub(r"\1_", " ".join(code.split()))
            if _BLOCK_LABEL.fullmatch(code):
                current.append(code)
            elif code and line[0].isspace() and not code.startswith((".", comment_marker)):
                note = _STACK_COMMENT.search(comment)
                current.append(
                    f"  {code}  {comment_marker} {note[0].lower()}" if note else f"  {code}"
                )
    return functions


def _rename_block_labels(old: list[str], new: list[str]) -> list[str]:
    """Return `old` with each block named like its counterpart in `new`, or uniquely without one.

    An added block renumbers all later ones, so every jump to them would appear as a change.
    """
    old_masked, new_masked = (
        [_BLOCK_REFERENCE.sub("LBB", line) for line in lines] for lines in (old, new)
    )
    # Each label or jump that matches apart from its number is a vote for one pair of blocks.
    votes = Counter[tuple[str, str]]()
    matcher = difflib.SequenceMatcher(None, old_masked, new_masked)
    for old_start, new_start, length in matcher.get_matching_blocks():
        old_labels = _BLOCK_REFERENCE.findall("\n".join(old[old_start : old_start + length]))
        new_labels = _BLOCK_REFERENCE.findall("\n".join(new[new_start : new_start + length]))
        votes.update(zip(old_labels, new_labels, strict=False))
    new_names, used_names = dict[str, str](), set[str]()
    for (old_name, new_name), _ in votes.most_common():
        if old_name not in new_names and new_name not in used_names:
            new_names[old_name] = new_name
            used_names.add(new_name)
    return [
        _BLOCK_REFERENCE.sub(lambda match: new_names.get(match[0], f"{match[0]}a"), line)
        for line in old
    ]


def _diff_function(
    name: str, module_name: str, a: _ModuleAssembly, b: _ModuleAssembly
) -> FunctionDiff | None:
    old_lines, new_lines = a.instructions.get(name, []), b.instructions.get(name, [])
    if (
        old_lines == new_lines
        or (old_lines := _rename_block_labels(old_lines, new_lines)) == new_lines
    ):
        return None
    statistics = [side.statistics.get(name, Counter()) for side in (a, b)]
    counts = [
        int(values[f"Num{kind}"] + values[f"NumFolded{kind}"])
        for kind in ("Spills", "Reloads", "VRCopies")
        for values in statistics
    ]
    _, _, *hunks = difflib.unified_diff(old_lines, new_lines, lineterm="", n=2)
    sizes = a.sizes.get(name), b.sizes.get(name)
    return FunctionDiff._make(
        (demangle_symbol(name), module_name, *sizes, *counts, "\n".join(hunks))
    )
