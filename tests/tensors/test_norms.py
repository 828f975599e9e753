import numpy as np
import pytest

from normcheck.tensors.norms import measure, top_agreement


@pytest.mark.parametrize("size", [1, 8191, 8192, 8193, 100_003])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int8, np.uint8])
def test_norms_equal_plain_float64_numpy(size, dtype):
    random = np.random.default_rng(size)
    got, expected = (random.uniform(1, 120, size).astype(dtype) for _ in range(2))
    g, e = got.astype(np.float64), expected.astype(np.float64)
    found, d = measure(got, expected, (0.1, 2)), np.abs(g - e)
    norm = np.linalg.norm
    wanted = (d.mean(), d.max(), norm(d) / norm(e), g @ e / norm(g) / norm(e))
    assert (found.l1, found.linf, found.l2_rel, found.cosine) == pytest.approx(wanted, rel=1e-12)
    assert (found.worst, found.outside) == (d.argmax(), np.count_nonzero(~np.isclose(g, e, 0.1, 2)))


def test_top1_ignores_trailing_axes_of_one():
    expected = np.array([[1.0, 2, 3], [3, 2, 1]]).reshape(2, 3, 1, 1)
    assert top_agreement(np.array([[0.0, 0, 9], [0, 9, 0]]).reshape(2, 3, 1, 1), expected) == 0.5
