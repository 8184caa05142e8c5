"""Accessors that the checkpoint tests share."""

from tensorlog_nb.core.view import get_view


def get_values(observation):
    return {name: tensor.tolist() for name, tensor in observation.items()}


def get_original_types(log):
    return {name: info.original_type for name, info in log.metadata.features.items()}


def get_skip_reasons(log):
    return {entry.name: entry.reason for entry in get_view(log).log_index.skipped}


class FileCreator:
    """An object that creates `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")
