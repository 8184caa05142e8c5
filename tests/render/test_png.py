import io

import numpy as np
import pytest
from PIL import Image

from tensorlog_nb.render.html.png import encode_color_png, encode_indexed_png


@pytest.mark.parametrize("shape", [(1, 1, 3), (7, 5, 3), (5, 7, 4)])
def test_pillow_decodes_color_pixels(shape):
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    assert np.array_equal(Image.open(io.BytesIO(encode_color_png(pixels))), pixels)


def test_pillow_decodes_palette_with_alpha():
    generator = np.random.default_rng(0)
    palette = generator.integers(0, 256, (56, 4), np.uint8)
    indices = generator.integers(0, 56, (9, 4), np.uint8).T
    image = Image.open(io.BytesIO(encode_indexed_png(indices, palette)))
    assert np.array_equal(image.convert("RGBA"), palette[indices])
