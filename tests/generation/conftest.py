import pytest

from normcheck import Options, verify
from support import decoders


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    return decoders.decoder(tmp_path_factory.mktemp("decoder") / "original.onnx")


@pytest.fixture
def generate():
    """One run of 8 steps, after the seeded prompts of 12 and 7 tokens."""

    def run(model, target="openvino:cpu", original=None, files=None, **options):
        options = {"generate": 8, "time": 0, "diagnose": False} | options
        return verify(model, target, reference_model=original, **files or {}, options=Options(**options)).runs[0]

    return run
