"""The HTML tag builder, and the only place that escapes text."""

import re
from collections.abc import Callable
from functools import cache, lru_cache, partial
from pathlib import Path

from markupsafe import Markup as Markup
from markupsafe import escape

from ...text_formatting import escape_unprintable

# Fast path: most of a long table's million strings need no escaping.
_is_safe_text = re.compile(r"[\w .,%()\[\]:+-]*", re.ASCII).fullmatch
_to_markup: Callable[[str], Markup] = partial(str.__new__, Markup)


def build_tag(tag: str, style: str, *children: str, css: str = "", **attributes: object) -> Markup:
    """Build a tag. `style` names rules of `styles.css`, and `css` adds data-dependent ones."""
    opening = f"<{tag}{_format_style_attribute(style, css)}"
    for name, value in attributes.items():
        if value != "":
            text = value if type(value) is Markup else _escape_text(str(value))
            opening += f' {name.rstrip("_").replace("_", "-")}="{text}"'
    if tag == "img":
        return _to_markup(f"{opening}>")
    return _to_markup(f"{opening}>{_escape_all(children)}</{tag}>")


def join_markup(*children: str) -> Markup:
    return _to_markup(_escape_all(children))


def _escape_all(texts: tuple[str, ...]) -> str:
    if len(texts) == 1:
        return texts[0] if type(texts[0]) is Markup else _escape_text(texts[0])
    return "".join([text if type(text) is Markup else _escape_text(text) for text in texts])


def _escape_text(text: str) -> str:
    return text if _is_safe_text(text) else str(escape(escape_unprintable(text)))


@lru_cache(maxsize=1024)
def _format_style_attribute(style: str, css: str) -> str:
    declarations = {
        name: value for rule in style.split() for name, value in _load_style_rules()[rule].items()
    }
    text = ";".join([*(f"{name}:{value}" for name, value in declarations.items()), css]).strip(";")
    return text and f' style="{text}"'


@cache
def _load_style_rules() -> dict[str, dict[str, str]]:
    stylesheet = Path(__file__).with_name("styles.css").read_text(encoding="utf-8")
    return {
        name: dict(re.findall(r"([\w-]+): ([^;]+);", body))
        for name, body in re.findall(r"^\.([\w-]+) \{(.*?)\}", stylesheet, re.MULTILINE | re.DOTALL)
    }
