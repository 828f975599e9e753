"""What the native and the web builds of ONNX Runtime share."""

import re

PROVIDERS = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "tensorrt": "TensorrtExecutionProvider",
    "webgpu": "WebGpuExecutionProvider",
    "qnn": "QNNExecutionProvider",
}
# y = Relu(x) on float[1], at IR 8 and opset 17. The child may have no `onnx` package to build it with.
PROBE_MODEL = bytes.fromhex(
    "08083a330a0c0a0178120179220452656c751201675a0f0a0178120a0a08080112040a020801"
    "620f0a0179120a0a08080112040a02080142040a001011"
)
_COPIES = ("MemcpyToHost", "MemcpyFromHost")


def device_of(provider: str) -> str:
    return next((device for device, known in PROVIDERS.items() if known == provider), provider)


def placement_in(log: str) -> tuple[dict[str, list[str]], dict[str, str]]:
    """Each device's nodes and each node's operator, from the verbose log of a session's start.

    If one device has all the nodes, the log names none.
    """
    lines = re.findall(r"VerifyEachNodeIsAssignedToAnEp\] +(.*)", log)
    if not lines:
        raise RuntimeError("this build of ONNX Runtime does not say where it placed the nodes")
    placement: dict[str, list[str]] = {}
    nodes: list[str] = []
    operators = {}
    for line in lines:
        if group := re.match(r"(All nodes|Node\(s\)) placed on \[(\w+)\]\. Number of nodes: (\d+)", line):
            nodes = placement.setdefault(device_of(group[2]), [])
            if group[1] == "All nodes":
                nodes.extend(["(not named)"] * int(group[3]))
        elif (node := re.match(r"(\S+) \((.*)\)", line)) and node[1] not in _COPIES:
            nodes.append(node[2] or node[1])
            operators[nodes[-1]] = node[1]
    return placement, operators
