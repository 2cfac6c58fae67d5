"""Safe mode's commands. Each is parsed against the options that are known to only read, and then written out anew."""

import getopt
import os
import re
import shutil
import stat
from dataclasses import dataclass
from pathlib import Path

from rollmill.core.errors import InvalidAction
from rollmill.core.execution.running_time import now
from rollmill.environments.sandbox.processes import SYSTEM_PATH
from rollmill.environments.sandbox.sensitive_paths import DENIED, is_sensitive
from rollmill.environments.sandbox.workspace import MOUNT, Workspace
from rollmill.environments.shell.safe_line import Blocked, Word, expand, split

MAX_PIPELINE_COMMANDS = 16
MAX_ARGUMENT_BYTES = 200_000
MAX_EXCLUDED_NAMES = 2000
_OVERHEAD_PER_ARGUMENT = 9  # the kernel also counts its pointer and its NUL


@dataclass(frozen=True, slots=True)
class _Options:
    """A command's allowed options, as `getopt` spells them: a ":" or "=" marks one that takes a value."""

    short: str
    long: str = ""
    """Separated by spaces."""

    def takes_value(self, option: str) -> bool:
        if option.startswith("--"):
            return f"{option[2:]}=" in self.long.split()
        return f"{option[1]}:" in self.short

    def parse(self, arguments: list[str]) -> tuple[list[tuple[str, str]], list[str]]:
        """The options with their values, and the operands. `--color` is ignored. Raises GetoptError."""
        try:
            return getopt.gnu_getopt(arguments, self.short, self.long.split())
        except getopt.GetoptError as error:
            if error.opt != "color":  # only getopt can tell that option from a pattern such as --color-primary
                raise
        others = [argument for argument in arguments if argument.partition("=")[0] != "--color"]
        return getopt.gnu_getopt(others, self.short, self.long.split())


_HEAD_AND_TAIL = _Options("c:n:qv", "bytes= lines= quiet silent verbose")
_OPTIONS = {
    "ls": _Options(
        "1aAbBcCdFghiklmnopQrRsStuUvxX",
        "all almost-all classify directory full-time group-directories-first human-readable inode recursive reverse "
        "size sort= time-style=",
    ),
    "cat": _Options("AbeEnstTv", "number number-nonblank show-all show-ends show-tabs squeeze-blank"),
    "head": _HEAD_AND_TAIL,
    "tail": _HEAD_AND_TAIL,
    "grep": _Options(
        "abcEFGhHiIlLnoPqrRsvwxA:B:C:e:m:",
        "after-context= before-context= byte-offset context= count exclude= exclude-dir= extended-regexp "
        "files-with-matches files-without-match fixed-strings ignore-case include= invert-match line-number "
        "line-regexp max-count= no-filename no-messages only-matching perl-regexp quiet recursive regexp= text "
        "with-filename word-regexp",
    ),
    "wc": _Options("clLmw", "bytes chars lines max-line-length words"),
    "du": _Options("abchkmsSxd:", "all apparent-size bytes human-readable max-depth= summarize total"),
    "df": _Options("ahHiklmPT", "all human-readable inodes local print-type total"),
    "date": _Options("uRd:", "date= rfc-3339= rfc-email utc"),
    "hostname": _Options("s", "short"),
    "pwd": _Options("LP"),
    "whoami": _Options(""),
    "which": _Options("a"),
    "whereis": _Options("bms"),
}
ALLOWED = sorted([*_OPTIONS, "echo", "find"])
_READS_FILES = {"cat", "head", "tail", "grep", "wc"}
_TAKES_PATHS = _READS_FILES | {"ls", "du", "df"}
_TAKES_PROGRAM_NAMES = {"which", "whereis"}

_FIND_OPERATORS = {"!", "(", ")", ",", "-a", "-and", "-o", "-or", "-not"}
_FIND_TESTS = {"-empty", "-executable", "-false", "-true", "-readable", "-writable"}
_FIND_ACTIONS = {"-ls", "-print", "-print0", "-prune", "-quit"}
_FIND_WITHOUT_VALUE = _FIND_OPERATORS | _FIND_TESTS | _FIND_ACTIONS | {"-depth", "-xdev"}
_FIND_BY_NAME = {"-name", "-iname", "-path", "-ipath", "-wholename", "-regex", "-iregex", "-regextype"}
_FIND_BY_STATUS = {"-type", "-size", "-perm", "-user", "-group", "-links"}
_FIND_BY_TIME = {"-mtime", "-mmin", "-atime", "-amin", "-ctime", "-cmin", "-newermt", "-newer"}
_FIND_WITH_VALUE = _FIND_BY_NAME | _FIND_BY_STATUS | _FIND_BY_TIME | {"-maxdepth", "-mindepth", "-printf"}


class SafeMode:
    """Turns one command line into argument lists that only read.

    The `cli` environment makes one for each line, and calls it on a thread, because it reads the disk.
    """

    def __init__(self, workspace: Workspace, timeout: float) -> None:
        self._workspace = workspace
        self._deadline = now() + timeout

    def plan(self, line: str) -> list[list[str]]:
        """The program and arguments of each command in the pipeline.

        Raises Blocked for what might write or run, InvalidAction for a path that is denied, and TimeoutError.
        """
        commands = split(line)
        if len(commands) > MAX_PIPELINE_COMMANDS:
            raise Blocked(f"a pipeline holds at most {MAX_PIPELINE_COMMANDS} commands")
        for name, *_ in commands:
            if name.text not in ALLOWED:
                raise Blocked(f"{name.text} is not one of: {', '.join(ALLOWED)}")
        return [self._command(name.text, words) for name, *words in commands]

    def _command(self, name: str, words: list[Word]) -> list[str]:
        # Globs are expanded before the checks, since a file can be called `-delete`.
        arguments: list[str] = []
        for word in words:
            arguments += expand(word, self._names_in)
        program = shutil.which(name, path=SYSTEM_PATH)
        if program is None:
            raise InvalidAction(f"Command not found: {name}")
        size = sum(len(os.fsencode(argument)) + _OVERHEAD_PER_ARGUMENT for argument in arguments)
        if size > MAX_ARGUMENT_BYTES:
            raise Blocked("its arguments are too long")
        return [program, *self._checked_arguments(name, arguments)]

    def _checked_arguments(self, name: str, arguments: list[str]) -> list[str]:
        if name == "echo":
            return arguments
        if name == "find":
            return self._find_arguments(arguments)
        options, operands = _parse(name, arguments)
        if name == "grep":
            return self._grep_arguments(options, operands)
        if name in _TAKES_PROGRAM_NAMES:
            if not all(re.fullmatch(r"\w[\w.+-]*", operand) for operand in operands):
                raise Blocked(f"{name} takes the names of programs")
            return [*options, *operands]
        if not operands:
            return options
        if name in _TAKES_PATHS:
            paths = [self._checked_path(operand, is_read=name in _READS_FILES) for operand in operands]
            return [*options, "--", *paths]
        is_date_format = name == "date" and len(operands) == 1 and operands[0].startswith("+")
        if is_date_format:
            return [*options, "--", *operands]
        raise Blocked(f"{name} with an argument would set something, or is not understood")

    def _grep_arguments(self, options: list[str], operands: list[str]) -> list[str]:
        has_pattern = any(option.startswith(("-e", "--regexp=")) for option in options)
        if not has_pattern:
            if not operands:
                raise Blocked("grep needs a pattern")
            pattern, *operands = operands
            options = [*options, f"--regexp={pattern}"]
        paths = [self._checked_path(operand, is_read=True) for operand in operands]
        options = ["-r" if option == "-R" else option for option in options]  # -R would follow links
        if "-r" in options or "--recursive" in options:
            # These go last, because the last rule that matches a name decides.
            options += self._grep_exclusions(paths or ["."])
        return [*options, "--", *paths]

    def _grep_exclusions(self, paths: list[str]) -> list[str]:
        """The options that keep a recursive search of `paths` out of sensitive files."""
        names: set[str] = set()
        for path in paths:
            names |= self._sensitive_names_below(path)
        options = []
        for name in sorted(names):
            literal = re.sub(r"([\\*?\[\]])", r"\\\1", name)
            options += [f"--exclude={literal}", f"--exclude-dir={literal}"]
        return options

    def _sensitive_names_below(self, start: str) -> set[str]:
        root = self._workspace.root
        names = set()
        for folder, subfolders, files in os.walk(os.path.realpath(self._workspace.directory / start)):
            self._check_deadline()
            sensitive = {name for name in subfolders + files if is_sensitive(Path(folder, name), root)}
            subfolders[:] = [name for name in subfolders if name not in sensitive]
            names |= sensitive
        if len(names) > MAX_EXCLUDED_NAMES:
            raise InvalidAction(DENIED)
        return names

    def _find_arguments(self, arguments: list[str]) -> list[str]:
        """`find` takes its starting points first, and then an expression."""
        starts = []
        for argument in arguments:
            if argument.startswith(("-", "(", "!")):
                break
            starts.append(self._checked_path(argument))
        expression = self._find_expression(arguments[len(starts) :])
        return (starts or ["."]) + expression

    def _find_expression(self, arguments: list[str]) -> list[str]:
        checked = []
        remaining = iter(arguments)
        for argument in remaining:
            if argument in _FIND_WITHOUT_VALUE:
                checked.append(argument)
                continue
            if argument not in _FIND_WITH_VALUE:
                raise Blocked(f"find's {argument} is not allowed")
            value = next(remaining, None)
            if value is None:
                raise Blocked(f"find's {argument} needs a value")
            if argument == "-newer":
                value = self._checked_path(value)
            checked += [argument, value]
        return checked

    def _checked_path(self, written: str, *, is_read: bool = False) -> str:
        """The operand as the real command must get it. `is_read` says that the command reads the file's content."""
        if written == "-" and is_read:  # stdin
            return written
        workspace = self._workspace
        real = workspace.resolve(written, confined=workspace.is_private)
        named = workspace.locate(written)
        # A link is denied for its own name, and for its target's.
        if is_sensitive(real, workspace.root) or is_sensitive(Path(os.path.normpath(named)), workspace.root):
            raise InvalidAction(DENIED)
        if is_read and _is_special_file(real):
            raise Blocked(f"{written} is a device or a pipe")
        if workspace.is_private and written.startswith(MOUNT):
            return str(named)
        return written

    def _names_in(self, folder: str) -> list[str]:
        """For globs. A folder that cannot or may not be listed is empty."""
        self._check_deadline()
        try:
            return os.listdir(self._workspace.resolve(folder, confined=self._workspace.is_private))
        except (OSError, InvalidAction):
            return []

    def _check_deadline(self) -> None:
        if now() > self._deadline:
            raise TimeoutError


def _is_special_file(path: Path) -> bool:
    if not os.path.exists(path):
        return False
    mode = path.stat().st_mode
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))


def _parse(name: str, arguments: list[str]) -> tuple[list[str], list[str]]:
    """A command's options, each written in full as one word, and its operands."""
    if name in ("head", "tail") and arguments and re.fullmatch(r"-\d+", arguments[0]):
        line_count = arguments[0].removeprefix("-")
        arguments = [f"-n{line_count}", *arguments[1:]]
    allowed = _OPTIONS[name]
    try:
        pairs, operands = allowed.parse(arguments)
    except getopt.GetoptError as error:
        reason = error.msg.replace("not recognized", "is not allowed")
        raise Blocked(f"{name}: {reason}") from None
    options = []
    for option, value in pairs:
        if not allowed.takes_value(option):
            options.append(option)
        elif option.startswith("--"):
            options.append(f"{option}={value}")
        elif value:
            options.append(option + value)
        else:
            raise Blocked(f"{name}: {option} needs a value")  # or it would take the next word for it
    return options, operands
