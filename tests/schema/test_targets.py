import pytest

from normcheck import InputError
from normcheck.schema.targets import Target


@pytest.mark.parametrize(
    ("typed", "canonical"),
    [
        (" OpenVINO:CPU ", "openvino:cpu"),
        ("onnxruntime:cuda, Precision=TF32, index=01,", "onnxruntime:cuda,index=1,precision=tf32"),
        ("onnxruntime:cpu,threads=2,optimize=False", "onnxruntime:cpu,optimize=false,threads=2"),
        ("onnxruntime:cpu,precision=f32,optimize=true,index=0", "onnxruntime:cpu"),
        ("openvino:npu,precision=f16", "openvino:npu"),
        ("openvino:npu,precision=f32,pool=Lab-2", "openvino:npu,pool=Lab-2,precision=f32"),
    ],
)
def test_canonical_form(typed, canonical):
    assert str(Target.parse(typed)) == canonical == str(Target.parse(canonical))


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("opnvino:cpu", "mean 'openvino:cpu'"),
        ("onnxruntime:cdua", "mean 'onnxruntime:cuda'"),
        ("openvino:auto", "unknown target"),
        ("openvino", "unknown target"),
        ("", "unknown target"),
        ("openvino:cpu,precison=f16", "mean 'precision'"),
        ("openvino:cpu,precision=fp16", "mean 'f16'"),
        ("openvino:cpu,threads=0", "from 1"),
        ("openvino:cpu,threads", "key=value"),
        ("openvino:cpu,threads=1,threads=2", "twice"),
        ("openvino:cpu,optimize=false", "no switch"),
        ("openvino:cpu,pool=../x", "letters"),
    ],
)
def test_a_mistake_is_named(typed, words):
    with pytest.raises(InputError, match=words):
        Target.parse(typed)
