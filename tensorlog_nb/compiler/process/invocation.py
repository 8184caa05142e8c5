"""A clang, opt, llc or lld command: the options to add to it, and the files that it writes."""

import re
import shutil
import subprocess
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path

from ...core.advisors.advisor import Advisor
from ...errors import CaptureError, NeverAskedError, UsageError
from ...storage.file_status import get_file_stamp
from .channel import parse_command
from .options import (
    OUTPUT_OPTION,
    PASSTHROUGH_OPTIONS,
    expand_response_files,
    remove_output_options,
)

COMPILER_CACHES = ("ccache", "sccache")
MIN_LLVM_VERSION = 17
# These versions store the inliner's default decision over another feature.
FEATURE_OVERWRITE_VERSIONS = range(17, 21)

SOURCE_PATTERN = re.compile(r"[^-].*\.(c|cc|cpp|cxx|c\+\+|m|mm|i|ii|ll|bc)", re.IGNORECASE)
_OPTIONS_WITH_VALUE = {*PASSTHROUGH_OPTIONS, "-o", "--output", "-include", "-main-file-name", "-MT"}
_OPTIONS_WITH_VALUE |= {"-MQ", "-D", "-mlink-builtin-bitcode", "-mlink-bitcode-file"}
_COMPILE_ONLY_OPTIONS = {"-c", "-S", "-E", "-fsyntax-only", "--compile", "--precompile"}


class Invocation:
    """One command and its working directory. `name` is the name of its module."""

    def __init__(
        self, argv: list[str], working_directory: Path | None = None, name: str = ""
    ) -> None:
        # On a hit, a compiler cache would not run the compiler.
        if Path(argv[0]).name in COMPILER_CACHES and argv[1:]:
            argv = parse_command(argv[1:])
        # Options appended after -- would be parsed as input files.
        self.argv = [argument for argument in argv if argument != "--"]
        self.recorded_argv = tuple(self.argv)
        """The command that the log records, even if the outputs of `argv` are redirected."""
        self.program = Path(argv[0]).name
        self.working_directory = directory = (working_directory or Path.cwd()).absolute()
        try:
            self.options = expand_response_files(self.argv[1:], directory)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"Cannot split a response file into arguments: {error}.") from None
        top_level = [
            option
            for previous, option in pairwise(["", *self.options])
            if previous not in _OPTIONS_WITH_VALUE
        ]
        self.sources = [directory / name for name in top_level if SOURCE_PATTERN.fullmatch(name)]
        self._is_lld = bool(re.match(r"ld\.lld\b", self.program))
        self._is_tool = bool(re.match(r"(opt|llc)\b", self.program))
        is_cc1 = self.options[:1] == ["-cc1"]
        self._is_driver = not (self._is_lld or self._is_tool or is_cc1)
        self.is_link = self._is_lld or (
            self._is_driver and _COMPILE_ONLY_OPTIONS.isdisjoint(top_level)
        )
        embed_option = self._find_last_option(r"-fembed-bitcode(=.*)?") if self._is_driver else ""
        self._has_codegen_job = embed_option in top_level and not embed_option.endswith(
            ("=off", "=marker")
        )
        """Whether a second job, which receives no options, generates the code."""
        self._has_compile_job = not self._is_lld and bool(self.sources or not self.is_link)
        self._uses_lto = self._find_last_option(r"-flto(=.*)?|-fno-lto").startswith("-flto")
        linker = self._find_last_option(r"--ld-path=.*") or self._find_last_option(r"-fuse-ld=.*")
        self.uses_lld = self._is_lld or bool(
            self.is_link and re.search(r"[=/.]lld(-\d+)?$", linker)
        )
        """Whether lld receives the advisor's options too, since any input may be bitcode."""
        self.name = name or (self.sources[:1] or [self._named_output or Path()])[0].name

    @property
    def compiler(self) -> str:
        """The compiler's name and version, as it prints them."""
        return _query_compiler_version(self.argv[0], get_file_stamp(Path(self.argv[0])))[0]

    @property
    def version(self) -> int:
        return _query_compiler_version(self.argv[0], get_file_stamp(Path(self.argv[0])))[1]

    @property
    def output(self) -> Path:
        if not (path := self.known_output):
            raise UsageError("score requires a command with one output.", "Name it with -o FILE.")
        return path

    @cached_property
    def known_output(self) -> Path | None:
        if named_output := self._named_output:
            return None if str(named_output) == "-" else self.working_directory / named_output
        if self.is_link:
            return self.working_directory / "a.out"
        if self._is_driver and len(self.sources) == 1 and {"-c", "-S"} & set(self.options):
            suffixes = (".ll", ".bc") if "-emit-llvm" in self.options else (".s", ".o")
            suffix = suffixes["-S" not in self.options]
            return self.working_directory / (self.sources[0].stem + suffix)
        return None

    @property
    def embeds_options(self) -> bool:
        """Whether the output contains the command line, including any options that are added."""
        pattern = r"-fembed-bitcode.*|-([fg]?record-(command-line|gcc-switches)|dwarf-debug-flags)"
        return bool(self._find_last_option(pattern))

    @property
    def embeds_lines(self) -> bool:
        """Whether enabling remarks would change the output, through a sanitizer's line numbers."""
        debug_option = self._find_last_option(
            r"-g(\d|gdb|lldb|dwarf.*|line-tables-only|mlt)?|-debug-info-kind=.*"
        )
        has_sanitizer = bool(self._find_last_option(r"-fsanitize=.*address.*"))
        return has_sanitizer and debug_option in ("", "-g0")

    def redirect_outputs(self, scratch_directory: Path) -> Invocation:
        """Return the same command, changed to write only to `scratch_directory`."""
        output = scratch_directory / (self.known_output or Path("module.o")).name
        argv = [self.argv[0], *remove_output_options(self.options, scratch_directory)]
        if self.sources[1:] and not self.is_link:
            # -o cannot name the outputs of several sources, so none is written.
            argv = [argument for argument in argv if argument not in ("-c", "-S", "-emit-obj")]
            argv += ["-fsyntax-only", "-Xclang"] * self._is_driver + ["-emit-codegen-only"]
        else:
            argv += ["-o", str(output), *self._coverage_flags]
        return self.with_argv(argv)

    def with_argv(self, argv: list[str]) -> Invocation:
        """Return an invocation that runs `argv` and is recorded as this one."""
        invocation = Invocation(argv, self.working_directory, self.name)
        invocation.recorded_argv = self.recorded_argv
        return invocation

    def with_assembly_output(self) -> Invocation:
        """Return the same command, changed to write commented assembly to its output."""
        if self._is_tool:
            flags = ["-filetype=asm"]
        else:
            flags = ["-S", "-fverbose-asm"] if self._is_driver else ["-S"]
        replaced_pattern = re.compile(r"-c|-emit-obj|-fno-verbose-asm|--?filetype=.*")
        return self.with_argv(
            [arg for arg in self.argv if not replaced_pattern.fullmatch(arg)] + flags
        )

    def build_advisor_argv(self, advisor: Advisor, pipe_base: str, *llvm_flags: str) -> list[str]:
        """Return the command with `advisor` connected to the pipes at `pipe_base`."""
        flags = [advisor.enable_flag, f"{advisor.channel_flag}={pipe_base}", *llvm_flags]
        if self._is_tool:
            return self.argv + flags
        flags = [argument for flag in flags for argument in ("-mllvm", flag)]
        # With a separate code generation job, the driver rejects -mllvm.
        compile_flags = _wrap_cc1_flags(flags) if self._has_codegen_job else flags
        return self.argv + compile_flags * self._has_compile_job + self._wrap_lld_flags(flags)

    @cached_property
    def user_remarks_path(self) -> Path | None:
        """The file to which the command's own options write remarks, if any."""
        pattern = r"(-foptimization-record-file|--?pass-remarks-output)=.*"
        if option := self._find_last_option(pattern):
            return self.working_directory / option.partition("=")[2]
        for option, path in pairwise(option for option in self.options if option != "-Xclang"):
            if option in ("-opt-record-file", "-pass-remarks-output", "--opt-remarks-filename"):
                return self.working_directory / path
        if self._find_last_option(r"-f(save-)?optimization-record.*"):
            return (self.known_output or self.working_directory / "a").with_suffix(".opt.yaml")
        return None

    def build_remark_flags(
        self, compile_path: Path, link_path: Path, passes: Sequence[str]
    ) -> list[str]:
        """Return options that write the remarks of `passes` to `compile_path` and `link_path`."""
        if self.user_remarks_path or not passes:
            return []
        pattern = "|".join(passes)
        if self._is_tool:
            return [f"-pass-remarks-output={compile_path}", f"-pass-remarks-filter={pattern}"]
        # The driver's own flags would add line tables to the object.
        flags = ["-opt-record-file", str(compile_path), "-opt-record-passes", pattern]
        if self._is_driver:
            flags = _wrap_cc1_flags(flags)
        lld_flags = ["--opt-remarks-filename", str(link_path), "--opt-remarks-passes", pattern]
        return flags * self._has_compile_job + self._wrap_lld_flags(lld_flags)

    def find_llvm_tool(self, name: str) -> str | None:
        """Return the path of a tool such as llvm-size, preferring the one beside the compiler."""
        sibling = Path(self.argv[0]).resolve().with_name(name)
        candidates = map(shutil.which, (str(sibling), f"{name}-{self.version}", name))
        return next(filter(None, candidates), None)

    def make_unused_advisor_error(self, advisor: Advisor) -> CaptureError:
        """Explain a compile that never used `advisor`. `NeverAskedError` means a valid command."""
        message = f"{self.program} never opened the {advisor.name} advisor."
        if diagnosis := self._diagnose_unused_advisor(advisor):
            return CaptureError(message, diagnosis)
        reason = "The pass did not run: the module has no function, or the pipeline lacks the pass."
        return NeverAskedError(message, reason)

    def _diagnose_unused_advisor(self, advisor: Advisor) -> str:
        runs_at_link = self._uses_lto and advisor.per_function
        if self.is_link and not self.uses_lld and (runs_at_link or not self._has_compile_job):
            return "A link is captured only through lld. Add -fuse-ld=lld."
        if self._has_codegen_job and advisor.per_function:
            return (
                "With -fembed-bitcode, clang passes no options to its code generator. "
                "Use -Xclang -fembed-bitcode=all instead."
            )
        if runs_at_link and not self.is_link:
            return "With -flto, registers are allocated at link time. Capture the link command."
        is_unoptimized = not self._is_tool and self._find_last_option(r"-O\w*") in ("", "-O0")
        if self._has_compile_job and is_unoptimized:
            reason = "It does not optimize at -O0, which is clang's default. Add -Oz or -O2."
            if (self.working_directory / "CMakeFiles").is_dir():
                reason += " With CMake, set CMAKE_BUILD_TYPE."
            return reason
        if self._has_compile_job:
            return ""
        if not advisor.per_function:
            return (
                "At link time, only ThinLTO uses this advisor: full LTO always uses LLVM's own "
                "inliner. Compile the inputs with -flto=thin and -Oz or -O2."
            )
        return "The link optimized no bitcode. Compile the inputs with -flto and -Oz or -O2."

    @property
    def _coverage_flags(self) -> list[str]:
        """Options that preserve the .gcda path, which the driver derives from the output path."""
        has_coverage = self._is_driver and self._find_last_option(r"--?coverage|-fprofile-arcs")
        if not (has_coverage and self.known_output) or self.is_link:
            return []
        directory = self._find_last_option(r"-fprofile-dir=.*").partition("=")[2]
        path = f"{directory}{self.known_output.with_suffix('.gcda')}"
        return _wrap_cc1_flags([f"-coverage-data-file={path}"])

    def _wrap_lld_flags(self, flags: list[str]) -> list[str]:
        if not self.uses_lld:
            return []
        # ThinLTO's threads would share the pipes, and its cache would skip the compile.
        flags = [*flags, "--thinlto-jobs=1", "--thinlto-cache-dir="]
        return flags if self._is_lld else [arg for flag in flags for arg in ("-Xlinker", flag)]

    def _find_last_option(self, pattern: str) -> str:
        return next(filter(re.compile(pattern).fullmatch, reversed(self.options)), "")

    @cached_property
    def _named_output(self) -> Path | None:
        options = ["", *self.options, ""]
        for index in reversed(range(1, len(options) - 1)):
            match = OUTPUT_OPTION.fullmatch(options[index])
            if match and options[index - 1] not in _OPTIONS_WITH_VALUE:
                return Path(match[1] or options[index + 1])
        return None


def _wrap_cc1_flags(flags: list[str]) -> list[str]:
    return [argument for flag in flags for argument in ("-Xclang", flag)]


@lru_cache
def _query_compiler_version(executable: str, stamp: object) -> tuple[str, int]:
    """Return the version line and major version. `stamp` invalidates the cache on a rebuild."""
    name = Path(executable).name
    if re.match(r"(ld64\.lld|lld-link|wasm-ld)\b", name):
        raise CaptureError(f"{name} cannot be captured. Of lld's linkers, only ld.lld can.")
    try:
        text = subprocess.run(
            [executable, "--version"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=30,
        ).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CaptureError(f"Cannot run {name}: {error}.") from None
    match = re.search(r".*(?:clang version|LLVM version|LLD) (\d+).*", text)
    if not match or int(match[1]) < MIN_LLVM_VERSION:
        raise CaptureError(
            f"Capturing requires clang, opt, llc or ld.lld from LLVM {MIN_LLVM_VERSION} or later.",
            f"{name} --version prints {text.strip().partition('\n')[0] or 'nothing'}.",
        )
    return match[0].strip(), int(match[1])
