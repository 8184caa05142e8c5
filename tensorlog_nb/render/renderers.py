"""Imports every module that registers a renderer."""

# ruff: noqa: F401
from .results import (
    collections,
    comparison,
    decision_costs,
    diff,
    files,
    findings,
    many_runs,
    metadata,
    model_diff,
    observation,
    overview,
    policies,
    source,
    statistics,
    tensor_diff,
    vocabulary,
    what_if,
)
from .tensors import summary, tensor, tree
