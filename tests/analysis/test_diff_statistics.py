"""The passes that `tl.diff` skips or infers do not change its statistics."""

import numpy as np
import pytest

import tensorlog_nb as tl


@pytest.mark.parametrize("zero_count", [0, 50])
@pytest.mark.parametrize("noise", [1e-9, 1e-5, 0.45, 0.55, 1e6])
def test_statistics_match_numpy(noise, zero_count):
    generator = np.random.default_rng(0)
    reference = generator.standard_normal(300_001)
    other = reference * (1 + noise * generator.choice([-1, 1], reference.size))
    reference[generator.integers(0, reference.size, zero_count)] = 0

    (record,) = tl.diff(reference, other, rtol=1e-5, atol=0).to_records()

    errors, is_nonzero = np.abs(other - reference), reference != 0
    assert record["mismatched"] == np.count_nonzero(~np.isclose(other, reference, 1e-5, 0))
    assert record["max_abs"] == errors.max()
    assert record["max_rel"] == (errors[is_nonzero] / np.abs(reference[is_nonzero])).max()
    cosine = reference @ other / np.linalg.norm(reference) / np.linalg.norm(other)
    assert record["cosine"] == pytest.approx(cosine, rel=1e-11)
    sqnr = 10 * np.log10(reference @ reference / (errors @ errors))
    assert record["sqnr"] == pytest.approx(sqnr, rel=1e-11)
