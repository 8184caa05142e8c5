"""Print the accuracy table of `docs/quantization.md`, beside ONNX Runtime's `qdq_loss_debug`.

Usage: python -m benchmarks.model_diff DIRECTORY REPEAT_COUNT MODEL...

DIRECTORY caches the exported files. The reference is always the PyTorch model. Each kind of fault
is planted in REPEAT_COUNT layers. LiteRT is omitted if DIRECTORY lacks its file.
"""

import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, qdq_loss_debug

import tensorlog_nb as tl

from .cases import iter_cases
from .models import load_model

# A fault is harmful if it lowers the output's SQNR by this much.
MIN_HARM_DB = 1


def run_qdq_loss_debug(float_path, qdq_path, batch, directory):
    """Return the errors of the activations and of the weights, as its documentation describes."""
    names = [value.name for value in onnx.load(qdq_path).graph.input]

    class Reader(CalibrationDataReader):
        def __init__(self):
            self.feeds = iter([dict(zip(names, map(np.asarray, batch), strict=True))])

        def get_next(self):
            return next(self.feeds, None)

    activations = []
    for path in qdq_path, float_path:
        augmented = directory / "augmented.onnx"
        qdq_loss_debug.modify_model_output_intermediate_tensors(path, augmented)
        activations.append(qdq_loss_debug.collect_activations(str(augmented), Reader()))
    matching = qdq_loss_debug.create_activation_matching(*activations)
    weights = qdq_loss_debug.create_weight_matching(str(float_path), str(qdq_path))
    activation_errors = qdq_loss_debug.compute_activation_error(matching)
    return activation_errors, qdq_loss_debug.compute_weight_error(weights)


def score_peer(case, float_path, batch):
    """Return whether each of the peer's three reports ranks the fault first, and the CPU times."""
    start = time.process_time()
    activations, weights = run_qdq_loss_debug(float_path, case.other, batch, float_path.parent)
    peer_end = time.process_time()
    tl.diff_models(float_path, case.other, batch)
    weight_name, output_name = case.tensor_names
    hits = {
        report: min(activations, key=lambda name: activations[name][report]) == output_name
        for report in ("qdq_err", "xmodel_err")
    }
    return hits | {
        "weight_error": min(weights, key=weights.get) == weight_name,
        "faults": 1,
        "peer_seconds": round(peer_end - start, 2),
        "our_seconds": round(time.process_time() - peer_end, 2),
    }


def score_diff(case, diff, correct_sqnr):
    if not case.fault:
        return {"correct": 1, "false_suspect": diff.suspect is not None}
    is_first = diff.rank_layers(1)[0]["name"] == case.layer
    is_harmful = diff.output_sqnr < correct_sqnr - MIN_HARM_DB
    return {
        "faults": 1,
        "first": is_first,
        "harmful": is_harmful,
        "harmful_first": is_harmful and is_first,
        "suspect": diff.suspect == case.layer,
        "wrong_suspect": diff.suspect not in (None, case.layer),
    }


def format_diff(diff):
    worst = (
        f"{record['name']} {record['local_sqnr']:.1f}/{record['restored_sqnr']:.1f}"
        for record in diff.rank_layers(3)
    )
    verdict = f"suspect={diff.suspect} output={diff.output_sqnr:.1f}"
    coverage = f"paired={diff.paired_fraction:.0%} divergent={len(diff.divergent_layers)}"
    return " | ".join([f"{verdict} {coverage}", *worst])


def main(directory, repeat_count, names):
    totals = defaultdict(Counter)
    for name in names:
        model, batches = load_model(name)
        for case in iter_cases(name, model, batches, directory, repeat_count):
            diff = tl.diff_models(model, case.other, batches[0])
            if not case.fault:
                correct_sqnr = diff.output_sqnr
            for group in case.scheme, case.fault or "no fault":
                totals[group].update(score_diff(case, diff, correct_sqnr))
            print(name, case.scheme, case.fault, case.layer, format_diff(diff), sep=" | ")
            if case.scheme == "ONNX QDQ" and case.fault:
                scores = score_peer(case, directory / f"{name}.float.onnx", batches[0])
                totals["qdq_loss_debug"].update(scores)
                print("  qdq_loss_debug", scores, flush=True)
    for group, counts in totals.items():
        print(group, dict(counts))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
