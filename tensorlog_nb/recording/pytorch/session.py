"""One `with tl.watch(...)` block: its backend, its recorder and its log file."""

import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from ...core.metadata import ModuleDetails
from ...core.trail import Recorder
from ...errors import TensorLogError, TensorLogWarning
from ..appending import LogAppender
from ..steps.encoding import StepEncoder
from ..steps.log_files import check_log_path, get_own_path, open_resumed_log, rotate_earlier_logs
from ..steps.recorder import NonFiniteDetectedError, RecorderOptions, StepRecorder
from ..steps.step_log import StepLog
from .backend import PyTorchBackend, create_stack_cache, get_rank_and_world_size
from .interception import no_function_modes
from .modules import ModuleIndex
from .passes import describe_error
from .training import has_optimizer


class WatchSession:
    def __init__(
        self,
        modules: ModuleIndex,
        path: Path,
        options: RecorderOptions,
        create_nan_error: Callable[[Path], Exception],
    ) -> None:
        self._modules, self._shared_path, self._options = modules, path, options
        self._create_nan_error, self._process_id = create_nan_error, os.getpid()
        self.path = get_own_path(path, *get_rank_and_world_size())
        """This rank's file. It changes if the process group is created inside the block."""
        check_log_path(self.path, resume=options.resume)
        self._stacks, self._encoder = create_stack_cache(), StepEncoder()
        self._log = StepLog(self._open_appender, self._encoder)
        self.recorder = StepRecorder(self._log, options, partial(has_optimizer, modules))
        self._backend = PyTorchBackend(modules, self.recorder, self._stacks, self._handle_error)
        self._is_closed = False

    def start(self) -> None:
        self._backend.install()

    def flush(self) -> None:
        """Write the observations that are finished, unless a pass is running."""
        if self._backend.is_idle:
            self._backend.run_exclusively(self.recorder.finish_passes)
            self._backend.run_exclusively(self.recorder.flush)

    def close(self, *, may_raise: bool) -> None:
        """Write the remaining observations, and restore PyTorch."""
        try:
            if self._process_id == os.getpid():
                self.recorder.raises_on_nan &= may_raise
                self._backend.run_guarded(partial(self.recorder.finish_passes, force=True))
        finally:
            self._backend.uninstall()
            if self._process_id == os.getpid() and not self._is_closed:
                self._close_log(None)

    def _open_appender(self) -> LogAppender:
        rank, world_size = get_rank_and_world_size()
        self.path = get_own_path(self._shared_path, rank, world_size)
        rotate_earlier_logs(self._shared_path, rank, world_size, resume=self._options.resume)
        self._modules.refresh()
        with no_function_modes():
            parameters, buffers = self._modules.get_parameters(), self._modules.get_buffers()
        self._encoder.rank = rank if world_size > 1 else None
        self._encoder.reserved_names = {*parameters, *buffers, *self._modules.get_names()}
        details = ModuleDetails(
            recorder=Recorder.WATCH.value,
            interval=self._options.interval,
            rank=rank,
            world_size=world_size,
            parameters=tuple(parameters),
            buffers=tuple(buffers),
        )
        resumed_view = open_resumed_log(self.path) if self._options.resume else None
        return LogAppender(self.path, details, self._stacks, resumed_view)

    def _handle_error(self, error: Exception) -> None:
        if isinstance(error, NonFiniteDetectedError):
            raise self._create_nan_error(self.path) from None
        self._backend.uninstall()
        self._close_log(error)

    def _close_log(self, error: Exception | None) -> None:
        """Write what can still be written. Warn of `error`, or of one that occurs meanwhile."""
        self._is_closed = True
        try:
            self.recorder.flush()
        except Exception as flush_error:
            error = error or flush_error
        if error:
            # After a failed assertion on a GPU, the step with the NaN cannot be read back.
            with suppress(Exception):
                reason = f"the recording stopped: {describe_error(error)}"
                self.recorder.record_failure(self._modules.root.name, reason)
        try:
            self._log.close(is_complete=error is None)
        except TensorLogError as close_error:
            error = error or close_error
        if error:
            cause = str(error) if isinstance(error, TensorLogError) else repr(error)
            message = f"tl.watch stopped recording, and the training continues. {cause}"
            # A filter that turns warnings into errors must not end the training either.
            with suppress(TensorLogWarning):
                warnings.warn(message, TensorLogWarning, stacklevel=1)
