import importlib

import pytest
import torch


@pytest.fixture(scope="module")
def kernel():
    """Return the kernel module, which runs in Triton's interpreter if there is no GPU."""
    with pytest.MonkeyPatch.context() as patch:
        if not torch.cuda.is_available():
            patch.setenv("TRITON_INTERPRET", "1")
            # Triton's own library functions are bound to a mode when they are imported.
            importlib.reload(importlib.import_module("triton.language.standard"))
            importlib.reload(importlib.import_module("triton.language"))
        yield importlib.import_module("tensorlog_nb.arrays.reduction_kernel")
