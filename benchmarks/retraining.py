"""Linked sizes of held-out projects, under a model trained by imitation and then on advantages.

`python -m benchmarks.retraining DIRECTORY` prints the table in docs/improve-a-policy.md.
DIRECTORY contains checkouts named zlib, cJSON, tinyxml2 and lz4. Only zlib is trained on.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import tensorlog_nb as tl

FLAGS = ["-Oz", "-fPIC", "-ffunction-sections", "-fdata-sections", "-DZ_HAVE_UNISTD_H", "-I."]
# The sources of each project, and its link options. A library without a program is linked whole.
PROJECTS = {
    "zlib": (["*.c", "test/minigzip.c"], []),
    "cJSON": (["cJSON.c", "test.c"], ["-lm"]),
    "tinyxml2": (["tinyxml2.cpp"], ["-shared"]),
    "lz4": (["lib/lz4.c", "lib/lz4hc.c", "lib/lz4frame.c", "lib/xxhash.c"], ["-shared"]),
}
TRAINING_PROJECT = "zlib"
SEEDS = range(3)
EXCLUDED_FEATURES = ("inlining_default", "inlining_decision")


def capture_project(root, name, policy=None):
    directory, (patterns, link_options) = root / name, PROJECTS[name]
    sources = sorted(path for pattern in patterns for path in directory.glob(pattern))
    scratch = Path(tempfile.mkdtemp(dir="."))
    objects = [str(scratch.absolute() / f"{source.stem}.o") for source in sources]
    entries = [
        {
            "directory": str(directory),
            "file": str(source),
            "arguments": ["clang-22", *FLAGS, "-c", str(source), "-o", output],
        }
        for source, output in zip(sources, objects, strict=True)
    ]
    (scratch / "compile_commands.json").write_text(json.dumps(entries), encoding="utf-8")
    link = ["clang-22", *objects, "-Wl,--gc-sections", *link_options, "-o", "linked"]
    return tl.capture(scratch, policy=policy, link=link, out=scratch / "logs")


def to_inputs(columns, names):
    values = np.hstack([np.asarray(columns[name]) for name in names]).astype(np.float32)
    return torch.from_numpy(np.sign(values) * np.log1p(np.abs(values)))


def train_model(model, inputs, labels, weights):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
    labels, weights = (torch.tensor(np.asarray(a), dtype=torch.float32) for a in (labels, weights))
    for _ in range(300):
        optimizer.zero_grad()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(model(inputs), labels, weights)
        loss.backward()
        optimizer.step()


def main(root):
    defaults = {name: capture_project(root, name) for name in PROJECTS}
    log = defaults[TRAINING_PROJECT]
    names = [name for name in log.features if name not in EXCLUDED_FEATURES]
    advantages = log.compute_advantages()
    dataset, missed_count = advantages.to_dataset(), sum(e.change < 0 for e in advantages)
    print(f"{len(advantages)} decisions measured; the other action is better for {missed_count}.")
    changes = {}
    for seed in SEEDS:
        torch.manual_seed(seed)
        layers = torch.nn.Linear(len(names), 16), torch.nn.ReLU(), torch.nn.Linear(16, 1)
        model = torch.nn.Sequential(*layers)

        def decide(observation, model=model):
            with torch.no_grad():
                return model(to_inputs(observation, names)).item() > 0

        stages = {
            "imitation": (log, log["inlining_decision"], np.ones((len(log), 1))),
            "advantages": (dataset, dataset["best_action"], np.log1p(dataset["weight"].array)),
        }
        for stage, (examples, labels, weights) in stages.items():
            train_model(model, to_inputs(examples, names), labels, weights)
            for name, default in defaults.items():
                change = tl.compare(default, capture_project(root, name, decide)).total_change
                changes.setdefault((name, stage), []).append(f"{change:+,}")
    print("\n| Project | `-Oz` | Imitation | Retrained on advantages |\n|---|---|---|---|")
    for name, default in defaults.items():
        cells = (", ".join(changes[name, stage]) for stage in stages)
        print(f"| {name} | {tl.compare(default, default).linked.a:,} | {' | '.join(cells)} |")


if __name__ == "__main__":
    source_root = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as working_directory, contextlib.chdir(working_directory):
        main(source_root)
