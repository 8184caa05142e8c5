"""Display

From an array to the output that a notebook saves. For a large array, treescope draws only the
corners, whereas tensorlog_nb summarizes and draws every value. For a model and for images, the peer
is lovely-tensors, which shows a line of statistics per tensor, or the images.
"""

import base64

import lovely_numpy
import lovely_tensors
import numpy as np
import torch
import treescope
from matplotlib.cbook import get_sample_data
from PIL import Image

import tensorlog_nb as tl

from .measure import format_ms, format_peer_time, measure_medians, print_table

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def run(logs):
    random = np.random.default_rng(0)
    rows = []
    for shape in (33, 300), (1000, 1000):
        array = random.standard_normal(shape, np.float32)
        rows.append(
            _measure_row(" × ".join(map(str, shape)), array, "treescope", _render_treescope, 31)
        )
    rows.append(
        _measure_row(
            "GPT-2's `state_dict`",
            _make_gpt2_state_dict(random),
            "lovely-tensors",
            _render_lovely_lines,
            3,
        )
    )
    rows.append(
        _measure_row(
            "16 × 3 × 224 × 224 images",
            _make_image_batch(),
            "lovely-tensors",
            _render_lovely_rgb,
            7,
        )
    )
    print_table(
        "Arrays and models", ["float32", "ours", "peer", "its time", "our bytes", "its bytes"], rows
    )
    columns = ["float32", "ours", "lovely-numpy, statistics only"]
    print_table("Large arrays", columns, map(_measure_large_array, (5000, 16_000)))


def _measure_large_array(side):
    array = np.tile(
        np.random.default_rng(0).standard_normal((100, side), np.float32), (side // 100, 1)
    )
    ours, peer = measure_medians(
        lambda: tl.tensor(array)._repr_mimebundle_(), lambda: lovely_numpy.lovely(array), rounds=3
    )
    return f"{side:,} × {side:,}", format_ms(ours), format_peer_time(peer, ours)


def _measure_row(title, value, peer, render_peer, rounds):
    def render_ours():
        return "".join(tl.tensor(value)._repr_mimebundle_().values())

    our_time, peer_time = measure_medians(render_ours, lambda: render_peer(value), rounds=rounds)
    sizes = (f"{len(text.encode()) / 1000:.1f} kB" for text in (render_ours(), render_peer(value)))
    return title, format_ms(our_time), peer, format_peer_time(peer_time, our_time), *sizes


def _render_treescope(array):
    with treescope.active_autovisualizer.set_scoped(treescope.ArrayAutovisualizer()):
        return treescope.render_to_html(array)


def _render_lovely_lines(tensors):
    return "\n".join(f"{name}: {lovely_tensors.lovely(value)}" for name, value in tensors.items())


def _render_lovely_rgb(images):
    picture = lovely_tensors.rgb(images, denorm=IMAGENET)._repr_png_()
    return f"{lovely_tensors.lovely(images)}{base64.b64encode(picture).decode()}"


def _make_gpt2_state_dict(random):
    """Return GPT-2's parameter names and shapes with random weights, which need no download."""
    shapes = {"wte.weight": (50257, 768), "wpe.weight": (1024, 768)}
    block = {"ln_1": (768,), "attn.c_attn": (768, 2304), "attn.c_proj": (768, 768)}
    block |= {"ln_2": (768,), "mlp.c_fc": (768, 3072), "mlp.c_proj": (3072, 768)}
    layers = {f"h.{index}.{name}": shape for index in range(12) for name, shape in block.items()}
    for name, shape in (layers | {"ln_f": (768,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return {
        name: torch.from_numpy(random.standard_normal(shape, np.float32))
        for name, shape in shapes.items()
    }


def _make_image_batch():
    with get_sample_data("grace_hopper.jpg") as file:
        photograph = np.asarray(Image.open(file)) / 255
    crops = np.stack(
        [photograph[index : index + 224, index : index + 224] for index in range(0, 256, 16)]
    )
    normalized = (crops - IMAGENET[0]) / IMAGENET[1]
    return torch.from_numpy(np.ascontiguousarray(normalized.transpose(0, 3, 1, 2), np.float32))
