"""Group the tensors of a model's repeated blocks, such as `layers.0.*` to `layers.99.*`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import count

_INDEX_PATTERN = re.compile(r"(?:^|(?<=\.))[0-9]{1,9}(?=[.:#]|$)")
_NUMBER_SUFFIX_PATTERN = re.compile(r"(?<=[^\W\d])[0-9]{1,9}(?=[.:#]|$)")


def _find_blocks(name: str) -> list[tuple[str, int]]:
    """Return the prefix and value of each list index in `name`, or else of a suffix as in fc12."""
    matches = list(_INDEX_PATTERN.finditer(name)) or _NUMBER_SUFFIX_PATTERN.finditer(name)
    return [(name[: match.start()], int(match[0])) for match in matches]


def group_repeated_blocks(names: Sequence[str], max_group_count: int) -> dict[str, list[int]]:
    """Return the indices of `names` by label, such as "layers.3.*" or "layers.4–7.*".

    Names are grouped only if there are more than `max_group_count`, and blocks are merged into
    the shortest ranges that meet that limit. Names outside blocks are never grouped.
    """
    if len(names) <= max_group_count:
        return {name: [index] for index, name in enumerate(names)}
    candidates = list(map(_find_blocks, names))
    numbers_by_prefix = defaultdict[str, set[int]](set)
    for prefix, number in (block for blocks in candidates for block in blocks):
        numbers_by_prefix[prefix].add(number)
    # Of nested lists, the longest is the stack of blocks.
    blocks = [
        max(pairs, key=lambda pair: len(numbers_by_prefix[pair[0]]), default=None)
        for pairs in candidates
    ]
    distinct_blocks = set(filter(None, blocks))
    available_count = max(
        max_group_count - blocks.count(None), len({p for p, _ in distinct_blocks})
    )
    range_length = next(
        length
        for length in (factor * 10**power for power in count() for factor in (1, 2, 4, 5))
        if len({(prefix, number // length) for prefix, number in distinct_blocks})
        <= available_count
    )
    numbers_by_range = defaultdict[tuple[str, int], list[int]](list)
    for prefix, number in sorted(distinct_blocks):
        numbers_by_range[prefix, number // range_length].append(number)
    groups = defaultdict[str, list[int]](list)
    for index, (label, block) in enumerate(zip(names, blocks, strict=True)):
        if block:
            numbers = numbers_by_range[block[0], block[1] // range_length]
            label = f"{block[0]}{numbers[0]}{f'–{numbers[-1]}' if numbers[1:] else ''}.*"
        groups[label].append(index)
    return {
        label if indices[1:] else names[indices[0]]: indices for label, indices in groups.items()
    }
