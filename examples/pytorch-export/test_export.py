"""Run this where export.py has written its files."""

import pytest
from net import example, model

from normcheck import verify
from normcheck.testing import assert_passes


def test_export():
    assert_passes(verify("net.onnx", "openvino:cpu", reference_model=model, inputs=example))


@pytest.mark.xfail(raises=AssertionError, strict=True, reason="tracing froze a `max`")
def test_traced_export():
    assert_passes(verify("traced.onnx", "openvino:cpu", reference_model=model, inputs=example))
