"""One operator, y = 3x, in a real ONNX Runtime library and a real OpenVINO extension."""

import json
import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

import onnx
import pytest

from support import models
from support.running import cli, run_one
from support.servers import program

# ONNX Runtime's C interface compiles much faster than its C++ one.
ONNXRUNTIME = """
#include <onnxruntime_c_api.h>

static const OrtApi* api;

static void compute(void*, OrtKernelContext* context) {
    const OrtValue* input;
    OrtValue* output;
    OrtTensorTypeAndShapeInfo* info;
    size_t rank, count;
    int64_t shape[8];
    float *x, *y;
    api->KernelContext_GetInput(context, 0, &input);
    api->GetTensorTypeAndShape(input, &info);
    api->GetDimensionsCount(info, &rank);
    api->GetDimensions(info, shape, rank);
    api->GetTensorShapeElementCount(info, &count);
    api->ReleaseTensorTypeAndShapeInfo(info);
    api->KernelContext_GetOutput(context, 0, shape, rank, &output);
    api->GetTensorMutableData(const_cast<OrtValue*>(input), (void**)&x);
    api->GetTensorMutableData(output, (void**)&y);
    for (size_t i = 0; i < count; i++) y[i] = FACTOR * x[i];
}

extern "C" OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
    static OrtCustomOp op = {};
    op.version = 8;
    api = base->GetApi(op.version);
    op.CreateKernel = [](auto...) -> void* { return &op; };
    op.KernelCompute = compute;
    op.KernelDestroy = [](void*) {};
    op.GetName = [](auto) { return "Triple"; };
    op.GetExecutionProviderType = [](auto) -> const char* { return nullptr; };
    op.GetInputTypeCount = op.GetOutputTypeCount = [](auto) -> size_t { return 1; };
    op.GetInputType = op.GetOutputType = [](auto, size_t) { return ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT; };
    op.GetInputCharacteristic = op.GetOutputCharacteristic = [](auto, size_t) { return INPUT_OUTPUT_REQUIRED; };
    OrtCustomOpDomain* domain;
    api->CreateCustomOpDomain("test", &domain);
    api->CustomOpDomain_Add(domain, &op);
    return api->AddCustomOpDomain(options, domain);
}
"""
OPENVINO = """
#include <openvino/frontend/onnx/extension/op.hpp>
#include <openvino/op/op.hpp>

struct Triple : ov::op::Op {
    OPENVINO_OP("Triple");
    Triple() = default;
    Triple(const ov::Output<ov::Node>& x) : Op({x}) { constructor_validate_and_infer_types(); }
    void validate_and_infer_types() override { set_output_type(0, ov::element::f32, get_input_partial_shape(0)); }
    std::shared_ptr<ov::Node> clone_with_new_inputs(const ov::OutputVector& inputs) const override {
        return std::make_shared<Triple>(inputs[0]);
    }
    bool visit_attributes(ov::AttributeVisitor&) override { return true; }
    bool has_evaluate() const override { return true; }
    bool evaluate(ov::TensorVector& y, const ov::TensorVector& x) const override {
        y[0].set_shape(x[0].get_shape());
        for (size_t i = 0; i < x[0].get_size(); i++) y[0].data<float>()[i] = 3 * x[0].data<const float>()[i];
        return true;
    }
};

using FromOnnx = ov::frontend::onnx::OpExtension<Triple>;
OPENVINO_CREATE_EXTENSIONS(std::vector<ov::Extension::Ptr>({std::make_shared<FromOnnx>("Triple", "test")}));
"""


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    headers = os.environ.get("NORMCHECK_TEST_ORT_INCLUDE")
    if not headers:
        pytest.skip("NORMCHECK_TEST_ORT_INCLUDE does not point at ONNX Runtime's headers")
    wheel = Path(find_spec("openvino").origin).parent
    linked = [file for part in ("", "_onnx_frontend") for file in wheel.glob(f"libs/libopenvino{part}.so*")]
    builds = {
        "openvino": (OPENVINO, f"-I{wheel / 'include'}", "-xnone", *linked),
        "onnxruntime": (ONNXRUNTIME, f"-I{headers}", "-DFACTOR=3"),
        "wrong": (ONNXRUNTIME, f"-I{headers}", "-DFACTOR=4"),
    }
    # No suffix, as on a worker, where a file's name is its hash.
    paths = {name: tmp_path_factory.mktemp("ops") / name for name in builds}
    for name, (source, *flags) in builds.items():
        command = [program("c++"), "-std=c++17", "-w", "-shared", "-fPIC", "-xc++", "-", *flags, "-o", paths[name]]
        subprocess.run(command, input=source.encode(), check=True)
    return paths


@pytest.fixture
def model(tmp_path):
    path = models.save(tmp_path / "m.onnx", "(float[2,4] x) => (float[2,4] y) { r = Relu(x) \n y = test.Triple(r) }")
    content = onnx.load(path)
    content.opset_import.add(domain="test", version=1)
    onnx.save(content, path)
    return path


def test_one_job_carries_a_library_for_its_reference_and_one_for_its_target(model, libraries, tmp_path):
    flags = [f"--custom-op={name}={libraries[name]}" for name in ("onnxruntime", "openvino")]
    done = cli("run", model, "--target", "openvino:cpu", *flags, "--time", 0, "--json", tmp_path / "job.json")
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads((tmp_path / "job.json").read_text())["reference"] == "onnxruntime:cpu,optimize=false"


@pytest.mark.parametrize(("library", "outcome"), [("onnxruntime", "pass"), ("wrong", "mismatch")])
def test_the_answer_comes_from_the_library(model, libraries, library, outcome):
    ops = {"Triple": libraries[library]}
    run = run_one(model, "onnxruntime:cpu", {"x": models.X}, {"y": models.ANSWER["y"] * 3}, custom_ops=ops)
    assert run.outcome == outcome, run.message


@pytest.mark.parametrize(("target", "library"), [("onnxruntime:cpu", "openvino"), ("openvino:cpu", "onnxruntime")])
def test_another_runtimes_library_leaves_the_operator_unknown(model, libraries, target, library):
    run = run_one(model, target, {"x": models.X}, {"y": models.X}, custom_ops={"Triple": libraries[library]})
    assert run.outcome == "unsupported"
    assert "custom op Triple" in run.log
