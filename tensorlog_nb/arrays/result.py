"""Base classes of results that display themselves and convert to tables."""

from collections.abc import Iterator, Sequence
from os import PathLike
from typing import Any, overload

from ..errors import import_optional_dependency
from ..frontend import load_frontend


class Displayable:
    """Displays as HTML in a notebook, and as equivalent text elsewhere."""

    def save(self, path: str | PathLike[str]) -> None:
        """Write this result as a self-contained HTML page to `path`, which must end in .html.

        The page lists every row, and names the compiler and the policy of each source log.

        >>> tl.load(tl.sample()).check().save("findings.html")
        """
        load_frontend().save_report(self, path)

    def __repr__(self) -> str:
        return load_frontend().format_text(self)

    def _repr_html_(self) -> str:
        return load_frontend().format_html(self)

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        return load_frontend().format_mime_bundle(self)


class TabularResult(Displayable):
    """A result that is also a table."""

    def to_records(self) -> list[dict[str, Any]]:
        """Return a dict of plain Python values for each row.

        >>> tl.load(tl.sample()).describe().to_records()[0]["name"]
        'mask'
        """
        raise NotImplementedError

    def to_pandas(self) -> Any:
        """Return the rows, indexed by their first column. No 64-bit integer is rounded.

        >>> tl.load(tl.sample()).describe().to_pandas().loc["mask", "count"].item()
        11616
        """
        pandas, records = import_optional_dependency("pandas"), self.to_records()
        columns = {name: [row[name] for row in records] for row in records[:1] for name in row}
        frame = pandas.DataFrame(
            {
                name: pandas.Series(values, dtype=_choose_dtype(values))
                for name, values in columns.items()
            }
        )
        return frame.set_index(frame.columns[0]) if records else frame


class ListResult[Entry](TabularResult, Sequence[Entry]):
    """A result that is a sequence of its `entries`, which are named tuples."""

    entries: list[Entry]

    @overload
    def __getitem__(self, key: int) -> Entry: ...
    @overload
    def __getitem__(self, key: slice) -> list[Entry]: ...
    def __getitem__(self, key: int | slice) -> Entry | list[Entry]:
        return self.entries[key]

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def to_records(self) -> list[dict[str, Any]]:
        """Return a dict of plain Python values for each entry.

        >>> list(tl.load(tl.sample()).rank_features().to_records()[0])
        ['name', 'correlation']
        """
        return [entry._asdict() for entry in self.entries]  # type: ignore[attr-defined]


def _choose_dtype(values: list[Any]) -> str | None:
    """Return the dtype that keeps integers from becoming floats, or None to let pandas infer it."""
    if any(map(_is_beyond_float_precision, values)):
        return "object"
    return "Int64" if set(map(type, values)) == {int, type(None)} else None


def _is_beyond_float_precision(value: object) -> bool:
    return isinstance(value, int) and abs(value) > 2**53
