"""Reading a pickle as data. Nothing that it names is imported or called."""

import pickle
from collections.abc import Callable, Iterable
from typing import IO, Any

import numpy as np

from ...storage.failures import MalformedDataError

# Hashing a tuple recurses on the C stack and repeats for shared items, so nesting is limited.
MAX_TUPLE_WEIGHT = 1 << 22


class PickledObject:
    """A record of what a pickle would have built: a global, or the result of calling one."""

    def __init__(self, type_name: str, args: tuple[Any, ...] | None = None) -> None:
        self.type_name = type_name
        self.args = args
        """None for the global itself."""
        self.state: Any = None
        self.items: dict[Any, Any] = {}
        self.elements: list[Any] = []

    def __call__(self, *args: Any) -> PickledObject:
        return PickledObject(self.type_name, args)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, element: Any) -> None:
        self.elements.append(element)

    add = append


def load_inert_pickle(stream: IO[bytes], load_persistent: Callable[[Any], Any] = tuple) -> Any:
    """Return the next pickle in `stream`, with a `PickledObject` for every non-builtin value."""
    unpickler = _InertUnpickler(stream, encoding="latin1")
    unpickler.persistent_load = load_persistent  # type: ignore[method-assign,assignment]
    try:
        return unpickler.load()
    except EOFError:
        raise MalformedDataError("its pickle is truncated") from None
    except (pickle.UnpicklingError, LookupError) as error:
        raise MalformedDataError(f"its pickle is invalid ({error!r})") from None


def decode_value(node: PickledObject) -> Any:
    """Return the bytes, number, text or NumPy array that `node` records, or else `node`."""
    match node.type_name.replace("._core.", ".core."), node.args:
        case name, None:
            return name
        case "_codecs.encode", [str(text), "latin1"]:
            return text.encode("latin1")
        case "__builtin__.bytes" | "builtins.bytes", []:
            return b""
        case "__builtin__.complex" | "builtins.complex", [float(real), float(imaginary)]:
            return complex(real, imaginary)
        case "torch.Size", [tuple(lengths)]:
            return lengths
        case "torch.device", [*parts] if _is_text(parts, int):
            return ":".join(map(str, parts))
        case name, [*parts] if name.startswith("pathlib.") and _is_text(parts):
            return "/".join(parts)
        case "numpy.core.multiarray.scalar", [dtype, data]:
            return _decode_array(node, dtype, data, (), "C")
        case "numpy.core.numeric._frombuffer", [data, dtype, shape, "C" | "F" as order]:
            return _decode_array(node, dtype, data, shape, order)
        case "numpy.core.multiarray._reconstruct", _ if len(node.state or ()) == 5:
            _, shape, dtype, is_fortran, data = node.state
            return _decode_array(node, dtype, data, shape, "F" if is_fortran else "C")
    return node


def _is_text(parts: Iterable[Any], *other_types: type) -> bool:
    return all(isinstance(part, (str, *other_types)) for part in parts)


def _decode_array(node: PickledObject, dtype: Any, data: Any, shape: Any, order: Any) -> Any:
    type_code, byte_order = dtype.args[0], dtype.state[1]
    if type_code[0] not in "biufcSU":
        return node
    data = decode_value(data) if isinstance(data, PickledObject) else data
    data = data.encode("latin1") if isinstance(data, str) else data
    return np.frombuffer(data, byte_order + type_code).reshape(shape, order=order)


# The C unpickler allocates its memo by the largest index, so one corrupt byte can exhaust memory.
class _InertUnpickler(pickle._Unpickler):
    stack: list[Any]
    read: Callable[[int], bytes]

    def __init__(self, stream: IO[bytes], encoding: str) -> None:
        super().__init__(stream, encoding=encoding)
        self._tuple_weights: dict[int, int] = {}

    def find_class(self, module: str, name: str) -> PickledObject:
        return PickledObject(f"{module}.{name}")

    def get_extension(self, code: int) -> None:
        # The base class would return a real object from copyreg's cache.
        raise pickle.UnpicklingError(f"unsupported extension code {code}")

    def _load_new_object(self) -> None:
        args = self.stack.pop()
        self.stack[-1] = self.stack[-1](*args)

    def _load_new_object_with_keywords(self) -> None:
        keywords = self.stack.pop()
        self._load_new_object()
        self.stack[-1].items.update(keywords)

    def _load_state(self) -> None:
        state = self.stack.pop()
        self.stack[-1].state = state

    def _load_bytearray(self) -> None:
        # The base class would allocate the stated length before reading.
        self.stack.append(self.read(int.from_bytes(self.read(8), "little")))

    @staticmethod
    def _limit_nesting(opcode: bytes) -> Callable[[Any], None]:
        load = pickle._Unpickler.dispatch[opcode[0]]

        def load_tuple(self: _InertUnpickler) -> None:
            load(self)  # type: ignore[arg-type]
            weights, items = self._tuple_weights, self.stack[-1]
            nested_weights = (weights.get(id(item), 0) for item in items if type(item) is tuple)
            weights[id(items)] = len(items) + 2 * sum(nested_weights)
            if weights[id(items)] > MAX_TUPLE_WEIGHT:
                raise pickle.UnpicklingError("tuples are nested too deeply")

        return load_tuple

    dispatch = pickle._Unpickler.dispatch | {
        pickle.NEWOBJ[0]: _load_new_object,
        pickle.NEWOBJ_EX[0]: _load_new_object_with_keywords,
        pickle.BUILD[0]: _load_state,
        pickle.BYTEARRAY8[0]: _load_bytearray,
        pickle.TUPLE[0]: _limit_nesting(pickle.TUPLE),
        pickle.TUPLE1[0]: _limit_nesting(pickle.TUPLE1),
        pickle.TUPLE2[0]: _limit_nesting(pickle.TUPLE2),
        pickle.TUPLE3[0]: _limit_nesting(pickle.TUPLE3),
    }
