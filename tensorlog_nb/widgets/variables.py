"""Find the notebook variables that refer to what a widget displays."""

import re
from collections.abc import Callable
from typing import Any

from IPython import get_ipython

from ..render.elements import Element, Hints, render_note


def find_variable(predicate: Callable[[Any], bool]) -> str:
    """Return a variable, or else `Out[n]`, whose value satisfies `predicate`; "" if none does."""
    shell = get_ipython()
    variables = list(shell.user_ns.items()) if shell else []
    names = [name for name, value in variables if predicate(value)]
    # The next cell may rebind `_`, `__` and `___`.
    stable_names = [name for name in names if not re.fullmatch(r"_+|_\d+", name)]
    outputs = [f"Out[{name[1:]}]" for name in names if re.fullmatch(r"_\d+", name)]
    return next(iter(stable_names + outputs), "")


def format_attribute_expression(widget: object, attribute: str) -> str:
    """Return an expression for `attribute` of `widget`, or "" if no variable refers to it."""
    name = find_variable(lambda value: value is widget)
    return name and f"{name}.{attribute}"


def render_python_hint(expression: str, suffix: str) -> Element:
    if expression:
        return Hints("In Python:", [expression + suffix])
    return render_note("Assign this widget to a variable to see the Python expression.")
