"""Spans of user input, and one-line errors that mark them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ..errors import UsageError
from ..text_formatting import truncate_text


class SourceSpan(NamedTuple):
    """A range of `source` without surrounding whitespace. `subject` names the input in errors."""

    subject: str
    source: str
    start: int
    stop: int

    @classmethod
    def from_text(cls, subject: str, source: str) -> SourceSpan:
        return cls(subject, source, 0, 0).get_subspan(0, len(source))

    @property
    def text(self) -> str:
        return self.source[self.start : self.stop]

    def get_subspan(self, start: int, stop: int) -> SourceSpan:
        text = self.source[start:stop]
        start += len(text) - len(text.lstrip())
        return self._replace(start=start, stop=start + len(text.strip()))

    def strip_brackets(self, brackets: str = "[]") -> SourceSpan | None:
        """Return the span inside the brackets, or None if it does not start with one."""
        if not self.text or self.text[0] not in brackets[::2]:
            return None
        if len(self.text) < 2 or self.text[-1] not in brackets[1::2]:
            raise self.get_subspan(self.start, self.start + 1).make_error("is never closed")
        return self.get_subspan(self.start + 1, self.stop - 1)

    def split(self, separator: str) -> Iterator[SourceSpan]:
        start = self.start
        for match in re.compile(separator).finditer(self.source, self.start, self.stop):
            yield self.get_subspan(start, match.start())
            start = match.end()
        yield self.get_subspan(start, self.stop)

    def split_items(self, separator: str = ",") -> list[SourceSpan]:
        """Return the spans between separators. A trailing separator is allowed."""
        spans = list(self.split(separator))
        return spans[:-1] if len(spans) > 1 and not spans[-1].text else spans

    def make_error(self, predicate: str) -> UsageError:
        prefix, suffix = self.source[: self.start], self.source[self.stop :]
        prefix = "…" + prefix[-30:] if len(prefix) > 31 else prefix
        marked_source = f"{prefix}‹{truncate_text(self.text, 40)}›{truncate_text(suffix, 30)}"
        quoted_text = repr(truncate_text(self.text, 40)) if self.text else "an empty value"
        return UsageError(f"In the {self.subject} {marked_source}, {quoted_text} {predicate}.")
