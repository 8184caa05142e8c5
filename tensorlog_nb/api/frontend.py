"""The implementation of `frontend.Frontend`. Each method imports only what it needs."""

from os import PathLike
from typing import TYPE_CHECKING, Any

from ..arrays.result import Displayable
from ..arrays.tensor import Tensor
from ..arrays.wrapping import Tree
from ..errors import TensorLogError
from ..frontend import Frontend
from ..render.display import render_html, render_mime_bundle, render_text
from ..render.errors import format_traceback

if TYPE_CHECKING:
    from ..compiler.process.run import Run
    from ..widgets.decision_panel import DecisionPanel


class _Frontend(Frontend):
    def format_text(self, result: Displayable) -> str:
        return render_text(result)

    def format_html(self, result: Displayable) -> str:
        return render_html(result)

    def format_mime_bundle(self, result: Displayable) -> dict[str, str]:
        return render_mime_bundle(result)

    def format_unread_summary(self, result: Tensor | Tree, value_count: int) -> str:
        from ..render.tensors import tensor, tree

        if isinstance(result, Tree):
            return tree.format_unread_tree(result, value_count)
        return tensor.format_unread_tensor(result)

    def format_traceback(self, error: TensorLogError) -> list[str]:
        return format_traceback(error)

    def save_report(self, result: Displayable, path: str | PathLike[str]) -> None:
        from ..render.report import save_report

        save_report(result, path)

    def plot_result(self, result: Any, ax: Any, count: int = 0) -> Any:
        from ..analysis.comparison.many_runs import Comparisons
        from ..analysis.comparison.two_runs import Comparison
        from ..render.plots.diff import plot_sqnr
        from ..render.plots.histograms import plot_drift
        from ..render.plots.many_runs import plot_runs

        match result:
            case Comparison():
                return plot_drift(result, count, ax)
            case Comparisons():
                return plot_runs(result, ax)
            case _:
                return plot_sqnr(result, ax)

    def diff_assembly(self, comparison: Any) -> Any:
        from ..compiler.replay.assembly_diff import diff_assembly

        return diff_assembly(comparison)

    def create_panel(self, run: Run) -> DecisionPanel:
        from ..widgets.decision_panel import DecisionPanel

        return DecisionPanel(run, run.awaited_call)


FRONTEND = _Frontend()
