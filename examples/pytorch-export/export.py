"""Write the net into the current folder: as a program, as ONNX by both exporters, and each of those as OpenVINO IR."""

import warnings

import openvino
import torch
from net import example, model

warnings.simplefilter("ignore")

names = {"input_names": ["x"], "output_names": ["y"]}
sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
program = torch.export.export(model, example, dynamic_shapes=[sizes])
torch.export.save(program, "net.pt2")
torch.onnx.export(program, f="net.onnx", verbose=False, **names)

# Tracing sees that the example has under 16 steps, and writes down only that side of `max`.
axes = {"x": {0: "batch", 1: "length"}}
torch.onnx.export(model, example, "traced.onnx", dynamo=False, dynamic_axes=axes, **names)

for name in ("net", "traced"):
    openvino.save_model(openvino.convert_model(f"{name}.onnx"), f"{name}.xml")
