"""Models and assertions that the tests of tl.watch share."""

import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import tensorlog_nb as tl
from tensorlog_nb.core.trail import OriginEvent, SkipEvent
from tensorlog_nb.io.loading import as_view

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Norm(nn.Module):
    def forward(self, x):
        mean_square = x.pow(2).mean(-1, keepdim=True)
        return x / mean_square.sqrt()  # no epsilon


class Length(nn.Module):
    """Its gradient is NaN for a row of zeros."""

    def forward(self, x):
        return x + x.square().sum(-1, keepdim=True).sqrt()  # length


def chain(**layers):
    return nn.Sequential(OrderedDict(layers))


def create_model(**layers):
    """Return a model in which `layers` receive zeros for an input row of zeros."""
    return chain(embed=nn.Linear(4, 4, bias=False), **layers, head=nn.Linear(4, 2)).to(DEVICE)


def create_batches(count, zero_row_index=None):
    batches = torch.randn(count, 3, 4, device=DEVICE)
    if zero_row_index is not None:
        batches[zero_row_index, 1] = 0
    return batches


def train(model, batches, compute_loss=torch.sum, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01)
    for batch in batches:
        optimizer.zero_grad()
        compute_loss(model(batch)).backward()
        optimizer.step()


def watch_training(model, batches, compute_loss=torch.sum, optimizer=None, **options):
    with tl.watch(model, "train.log", **options) as watcher:
        train(model, batches, compute_loss, optimizer)
    return watcher.log


def find_line(comment):
    """Return the number of the line that ends in `comment`, in the caller's file or this one."""
    for path in sys._getframe(1).f_code.co_filename, __file__:
        for number, line in enumerate(Path(path).read_text().splitlines(), 1):
            if line.endswith(f"# {comment}"):
                return number
    raise LookupError(comment)


def get_column(log, name):
    return [row[name].item() if name in row else None for row in log]


def get_tensor_names(observation):
    return [name.removesuffix(".rms") for name in observation if name.endswith(".rms")]


def get_statistics(observation, name):
    return [observation[f"{name}.{field}"].item() for field in ("rms", "mean", "min", "max")]


def approximate_statistics(tensor, tolerance=1e-4):
    values = tensor.detach().double().cpu().numpy()
    expected = [np.sqrt(np.mean(values**2)), values.mean(), values.min(), values.max()]
    return pytest.approx(expected, rel=tolerance, abs=expected[0] * tolerance)


def get_origins(log):
    return [event for event in as_view(log).events if isinstance(event, OriginEvent)]


def get_first_nan(log):
    """Return the phase, module, operation and step of the first NaN that is no scale overflow."""
    origin = next(o for o in get_origins(log) if o.nan_count and not o.is_scale_overflow)
    return origin.phase, origin.name, origin.operation, log[origin.row]["step"].item()


def get_skip_reasons(log):
    return {e.name: e.reason for e in as_view(log).events if isinstance(e, SkipEvent)}
