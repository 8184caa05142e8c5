"""Parsing of a query into an AST, and resolution of its column names.

A query has Python's syntax plus backticks, time units, intervals and operator aliases. These are
rewritten as plain Python before parsing.
"""

import ast
import re

from ..core.catalog import Field, Key
from ..core.view import View
from ..errors import TensorLogError, UnknownNameError, UsageError
from ..text_formatting import truncate_text
from .filters import require_times
from .units import Interval, parse_seconds, parse_seconds_interval

MAX_LENGTH = 20_000
MAX_DEPTH = 100
MAX_BITS = 8192

CONSTANTS = {"inf": float("inf"), "true": True, "false": False}
SOURCE_COLUMNS = ("path", "line", "caller", "callee", "inlined", "ambiguous")

# As in pandas, & and | bind as loosely as `and` and `or`.
_OPERATOR_ALIASES = {
    "&": "and",
    "&&": "and",
    "|": "or",
    "||": "or",
    "~": "not",
    "!": "not",
    "=": "==",
}
_KEYWORDS = ("and", "or", "not", "in")
_OPERATOR_CORRECTIONS = {
    "=>": ">=",
    "=<": "<=",
    "<>": "!=",
    "=!": "!=",
    "===": "==",
    ">>": ">",
    "<<": "<",
}

_NUMBER = r"(?:\d[\d_]*\.?[\d_]*|\.\d[\d_]*)(?:e[-+]?\d+)?"
_UNIT = r"\s*(?:ns|[uµμm]s|s|min|m|h)\b"
_BOUND = rf"\s*(?:{_NUMBER}(?:{_UNIT})?|inf)\s*"
_INTERVAL = rf"[\[(]{_BOUND},{_BOUND}[])]"
_TOKEN = re.compile(
    r"`(?P<quoted>(?:[^`]|``)*)`"
    r"""|(?P<string>r?(?:"(?:[^"\\]|\\.)*"?|'(?:[^'\\]|\\.)*'?))"""
    rf"|(?P<subject>time_*\s+(?:not\s+)?)?in\s*(?P<interval>{_INTERVAL})"
    r"|(?:(?:np|numpy|math)\.(?=[a-z]))?(?P<name>[^\W\d]\w*(?:\.\w+)*)"
    rf"|(?P<time>{_NUMBER}{_UNIT})"
    rf"|(?P<number>0[xob][\da-f_]+|{_NUMBER})"
    rf"|(?P<operator>{'|'.join(_OPERATOR_CORRECTIONS)}|[<>=!]=|&&?|\|\|?|[~!=])"
    r"|\s+",
    re.IGNORECASE,
)
_BARE_TIME_CONDITION = re.compile(
    rf"(?P<interval>{_INTERVAL})|[<>]=?\s*{_NUMBER}{_UNIT}", re.IGNORECASE
)
_ESCAPE = re.compile(r"""\\([\\'"abfnrtvxuUN0-3])?""")


class Query:
    def __init__(self, text: str, view: View) -> None:
        if not isinstance(text, str):
            raise UsageError(
                f"A query must be a str, got {type(text).__name__}.",
                "To select by a mask, write log[mask].",
            )
        self.text = text.strip()
        if len(self.text) > MAX_LENGTH:
            raise UsageError(f"The query exceeds the limit of {MAX_LENGTH:,} characters.")
        self.has_bitwise_operators = False
        # These three are keyed by identifier in the AST.
        self.keys: dict[str, Key] = {}
        self.columns: dict[str, str] = {}
        self.intervals: dict[str, Interval] = {}
        self._quoted: dict[str, str] = {}
        self._original_text: dict[str, str] = {}
        self._features = view.keys_by_name
        self.tree = self._parse()
        self._resolve_names(self.tree, view, 0)

    def make_error(self, node: ast.AST, predicate: str) -> UsageError:
        expression = re.sub(
            r"\w+", lambda match: self._original_text.get(match[0], match[0]), ast.unparse(node)
        )
        return UsageError(f"In the query, ‹{truncate_text(expression)}› {predicate}.")

    def _parse(self) -> ast.expr:
        text = self.text
        if text in self._features and not text.isidentifier():
            text = _quote_name(text)
        elif match := _BARE_TIME_CONDITION.match(text):
            text = f"time_ in {text}" if match["interval"] else f"time_ {text}"
        normalized_text = _TOKEN.sub(self._normalize_token, text).strip()
        try:
            tree = ast.parse(normalized_text, mode="eval").body
        except RecursionError, MemoryError:
            raise _make_depth_error() from None
        except (SyntaxError, ValueError) as error:
            reason = str(getattr(error, "msg", error)).partition(". ")[0]
            message = f"The query ‹{truncate_text(self.text)}› cannot be parsed: {reason}."
            raise UsageError(message, *self._suggest_backticks()) from None
        # A hexadecimal literal bypasses Python's digit limit, and a message could not format it.
        values = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
        if any(isinstance(value, int) and value.bit_length() > MAX_BITS for value in values):
            raise UsageError(f"The query has a number of over {MAX_BITS:,} bits.")
        return tree

    def _normalize_token(self, token: re.Match[str]) -> str:
        """Return the token as plain Python for which `ast.parse` emits no warning.

        Warning filters are process-wide, so they cannot be changed safely from a thread.
        """
        kind = token.lastgroup
        text = token[kind] if kind else ""
        if kind == "quoted" or (kind == "name" and "." in token[0] and token[0] in self._features):
            identifier = self._make_placeholder(token, token[0])
            self._quoted[identifier] = text.replace("``", "`") if kind == "quoted" else token[0]
            text = identifier
        elif kind == "string" and text[0] in "\"'":
            text = _ESCAPE.sub(lambda escape: escape[0] if escape[1] else r"\\", text)
        elif kind == "interval":
            text = f"{token['subject'] or ''} in {self._normalize_interval(token)}".replace(
                "NOT", "not"
            )
        elif kind == "time":
            text = str(parse_seconds(text))
        elif kind == "name" and text.lower() in _KEYWORDS:
            text = text.lower()
        elif kind == "operator":
            self._check_operator(text)
            self.has_bitwise_operators |= text in ("&", "|", "~")
            text = _OPERATOR_ALIASES.get(text, text)
        return f" {text} "

    def _make_placeholder(self, token: re.Match[str], original: str) -> str:
        self._original_text[identifier := f"_token_{token.start()}_"] = original
        return identifier

    def _normalize_interval(self, token: re.Match[str]) -> str:
        """Replace an interval by a placeholder. `[a, b]` is a list unless it has times."""
        text, subject = token["interval"], (token["subject"] or "").split()[:1]
        is_time = re.search(rf"[\d.]{_UNIT}", text, re.IGNORECASE) or (
            subject and subject[0] not in self._features
        )
        if not is_time and text[0] + text[-1] in ("[]", "()"):
            return text
        identifier = self._make_placeholder(token, text)
        self.intervals[identifier] = parse_seconds_interval(text)
        return identifier

    def _check_operator(self, operator: str) -> None:
        if operator in _OPERATOR_CORRECTIONS:
            hint = f"Did you mean {_OPERATOR_CORRECTIONS[operator]}?"
            if operator == ">>":
                hint += " To append to a file instead, put the query in quotes."
            raise UsageError(
                f"In the query {truncate_text(self.text)}, ‹{operator}› is not an operator.", hint
            )

    def _suggest_backticks(self) -> list[str]:
        """Return a hint if the query has an unquoted feature name that is not an identifier."""
        unquoted_text = re.sub(r"`[^`]*`", "", self.text)
        candidates = [
            name for name in self._features if name in unquoted_text and not name.isidentifier()
        ]
        name = max(candidates, key=len, default="")
        return [f"Put this name in backticks: {truncate_text(_quote_name(name))}."] if name else []

    def _resolve_names(self, node: ast.AST, view: View, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise _make_depth_error()
        if isinstance(node, ast.Attribute):
            raise self._make_unknown_name_error(ast.unparse(node), view)
        if isinstance(node, ast.Name):
            self._resolve_name(node.id, view)
        for child in ast.iter_child_nodes(node):
            if not (isinstance(node, ast.Call) and child is node.func):
                self._resolve_names(child, view, depth + 1)

    def _resolve_name(self, name: str, view: View) -> None:
        """Resolve `name` to a feature, or else to a built-in column, which may end in `_`."""
        column_name = name.rstrip("_")
        if name in self._quoted or name in self._features:
            self.keys[name] = view.get_key(self._quoted.get(name, name))
        elif column_name == "id":
            self.keys[name] = Field.ID
        elif column_name == "time" or column_name in view.columns:
            if column_name == "time":
                require_times(view)
            self.columns[name] = column_name
        elif name not in self.intervals and name.lower() not in CONSTANTS:
            raise self._make_unknown_name_error(name, view)

    def _make_unknown_name_error(self, name: str, view: View) -> TensorLogError:
        if name in SOURCE_COLUMNS:
            return UsageError(f"This log has no {name!r} column.", "log.with_remarks adds it.")
        if name.lower() == "nan":
            return UsageError("Nothing equals NaN, not even NaN.", "Use isnan(x).")
        error = UnknownNameError.from_known_names(
            "feature", name, [*self._features, "id", *view.columns]
        )
        return UnknownNameError(error.message, *(self._suggest_backticks() or error.next_steps))


def _quote_name(name: str) -> str:
    return f"`{name.replace('`', '``')}`"


def _make_depth_error() -> UsageError:
    return UsageError(f"The query nests deeper than the limit of {MAX_DEPTH}.")
