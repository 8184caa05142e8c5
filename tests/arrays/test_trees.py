"""Traversal of nested containers."""

from collections import namedtuple
from dataclasses import dataclass

import jax
import numpy as np
import pytest
import torch

import tensorlog_nb as tl
from tensorlog_nb.arrays.trees import flatten_tree, is_tree


@dataclass
class Batch:
    inputs: object
    mask: object = None


def test_leaves_have_dotted_names_in_order():
    one, pair = np.ones(1), namedtuple("Pair", "low high")
    tree = {"z": [one, (one, 2.5)], "a": Batch(pair(1, one)), "a.inputs.low": [[1, 2], [3, 4]]}
    names = ["z.0", "z.1.0", "z.1.1", "a.inputs.low", "a.inputs.high", "a.inputs.low_2"]
    assert list(flatten_tree(tree)) == names
    assert flatten_tree(one, "x")["x"] is one


def test_list_of_numbers_is_one_array():
    assert not any(map(is_tree, [[], [1, 2], [[1.0], [2.0]], "text", np.ones(2), tl.tensor([1])]))
    assert is_tree(["loss", np.nan]) and not is_tree(["loss", "nan"])
    assert all(map(is_tree, [{}, [np.ones(2)], [[1], [2, 3]], [1, {"a": 2}], (None, np.ones(1))]))


def test_cyclic_tree_raises():
    tree = {}
    tree["again"] = tree
    with pytest.raises(tl.UsageError, match="contains itself"):
        flatten_tree(tree)


@pytest.mark.slow
@pytest.mark.parametrize("tree", [None, 1, np.ones(1)])
def test_shared_subtrees_count_toward_node_limit(tree):
    for _ in range(40):
        tree = {"a": tree, "b": tree} if isinstance(tree, dict | np.ndarray) else [tree, tree]
    with pytest.raises(tl.TensorLogError, match="more than the limit"):
        flatten_tree(tree)


@pytest.mark.slow
def test_torch_modules_and_jax_trees_are_flattened():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    assert list(flatten_tree(model)) == list(model.state_dict())

    class PytreeNode:
        def __init__(self, *contents):
            self.contents = contents

    jax.tree_util.register_pytree_node(
        PytreeNode, lambda box: (box.contents, None), lambda _, c: PytreeNode(*c)
    )
    assert list(flatten_tree({"box": PytreeNode(jax.numpy.ones(2), {"w": 1})})) == [
        "box.0",
        "box.1.w",
    ]


def test_tree_at_depth_limit_is_displayed(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    tree = np.array([np.nan])
    for _ in range(100):
        tree = {"child": tree, "weight": np.ones(2)}
    assert "101 tensors" in (text := str(tl.tensor(tree))) and text.count("float64") == 101
