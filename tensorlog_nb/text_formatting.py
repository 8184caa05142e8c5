"""Formatting of names, counts and lists for messages and displays."""

from collections import Counter
from collections.abc import Container, Sequence


def escape_unprintable(text: str) -> str:
    """Return `text` with control, bidirectional and surrogate characters as escape sequences."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def truncate_text(text: str, limit: int = 80) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(names: Sequence[str], count: int = 0, limit: int = 8) -> str:
    """Join the first `limit` names. `count` is the total, if `names` is already truncated."""
    omitted_count = (count or len(names)) - len(names[:limit])
    text = ", ".join(truncate_text(name, 48) for name in names[:limit])
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def find_close_matches(name: str, candidates: Sequence[str]) -> list[str]:
    """Return up to three `candidates` that are similar to `name` or contain it."""
    from difflib import get_close_matches

    # Fuzzy matching is slow, so the number and the length of the candidates are capped.
    query = name[:60].lower()
    by_prefix = {candidate[:60].lower(): candidate for candidate in candidates[:2000]}
    similar_names = [
        by_prefix[prefix] for prefix in get_close_matches(query, by_prefix, cutoff=0.75)
    ]
    # A transposition in a name as short as "log" scores below the cutoff.
    similar_names = (
        similar_names
        or [name for key, name in by_prefix.items() if sorted(key) == sorted(query)][:3]
    )
    return similar_names or [other for other in candidates if query and query in other.lower()][:3]


def make_unique_name(name: str, used_names: Container[str], padding: str = "_") -> str:
    """Return `name`, with `padding` appended until it is not in `used_names`."""
    while name in used_names:
        name += padding
    return name


def make_numbered_name(
    name: str, use_counts: Counter[str], reserved_names: Container[str] = (), separator: str = "_"
) -> str:
    """Return `name` on its first use, and then `name_2`, `name_3` and so on.

    Update `use_counts`. No name is returned twice, and no number yields one of `reserved_names`.
    """
    candidate = name
    while use_counts[candidate] or (candidate != name and candidate in reserved_names):
        use_counts[name] += 1
        candidate = f"{name}{separator}{use_counts[name]}"
    use_counts[candidate] += 1
    return candidate
