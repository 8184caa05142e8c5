from unittest.mock import patch

import numpy as np

import tensorlog_nb as tl
from tensorlog_nb.storage import content


def test_large_log_with_varying_shapes_is_indexed_in_few_reads(tmp_path):
    lengths = np.random.default_rng(0).integers(1, 5000, 1000).tolist()
    with tl.Writer(path := tmp_path / "varying.log") as writer:
        for index, length in enumerate(lengths):
            writer.observe({"x": np.full(length, index, np.int32)})
    assert path.stat().st_size > content.MEMORY_BYTES

    with patch.object(content, "_read_file", wraps=content._read_file) as read_file:
        log = tl.load(path)

    assert read_file.call_count < len(lengths) / 5
    assert [(len(x), x[-1]) for x in log["x"]] == list(zip(lengths, range(1000), strict=True))
