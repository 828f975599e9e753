"""The PyTorch module that a node came from, as exporters and converters spell it in names and metadata."""

import re
from collections.abc import Mapping

_CONVERTED = re.compile(r"(?:__module\.([^/]+)/)?(?:aten|prim|ov_ext)::")


def module_of(name: str, metadata: Mapping[str, str] | None = None) -> str | None:
    """The module's path, which is empty for the outermost one. None if the node does not say."""
    # The default ONNX exporter lists the modules around a node, and then the node.
    if scopes := re.findall(r"'([^']*)'", (metadata or {}).get("pkg.torch.onnx.name_scopes", ""))[:-1]:
        return str(scopes[-1])
    # OpenVINO's converter writes `__module.layer1.0.bn1/aten::batch_norm/BatchNormInference`.
    if converted := _CONVERTED.match(name):
        return converted[1] or ""
    if not name.startswith("/"):
        return None
    # The tracing exporter writes `/layer1/layer1.0/bn1/BatchNormalization`: an item of a list repeats the list's name.
    path: list[str] = []
    for scope in name.split("/")[1:-1]:
        path[-1:] = [scope] if path and scope.startswith(f"{path[-1]}.") else [*path[-1:], scope]
    return ".".join(path)
