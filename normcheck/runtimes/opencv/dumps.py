"""What an allocated OpenCV net says of its layers. Its two dumps are the only way to ask."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

_BOX = re.compile(r'^\t".*" \[label="\{?(?P<first>.*?)\\n.*\\[ln](?P<label>\w+/\w+)\\n', re.MULTILINE)
_NODE = re.compile(r"^  node \{\n(.*?)^  \}", re.MULTILINE | re.DOTALL)
_PREFERRED = re.compile(r'key: "Preferable \w+"\s+value: "(\w+)"')


def labels(net: Any) -> dict[str, str]:
    """`BACKEND/TARGET` of each layer that worked in the last call. A layer fused into another did not."""
    listing = _listing(net)
    found = {}
    for node in _NODE.findall(listing):
        backend, target = re.findall(r'^      s: "(\w+)"$', node, re.MULTILINE)[-2:]
        found[_field(node, "name")[0]] = f"{backend}/{target}"
    # The listing leaves out the last layers, and keeps a back end that gave up on a layer. The drawing has both
    # right, but labels a group by its first member only.
    found |= {box["first"]: box["label"] for box in _BOX.finditer(net.dump())}
    # What neither labels is a last layer drawn behind fused ones, which happens only if the back end took it.
    preferred = "/".join(_PREFERRED.findall(listing))
    ticks = net.getPerfProfile()[1].reshape(-1)
    return {name: found.get(name, preferred) for name, spent in zip(net.getLayerNames(), ticks, strict=True) if spent}


def sources(net: Any) -> dict[str, list[str]]:
    """The layers that each layer reads."""
    found: dict[str, list[str]] = defaultdict(list)
    layers = set(net.getLayerNames())
    for node in _NODE.findall(_listing(net)):
        name = _field(node, "name")[0]
        found[name] += [
            layer for source in _field(node, "input") if (layer := source.rpartition("_output")[0]) in layers
        ]
        # A last layer appears only as an output of those that it reads.
        for last in layers.intersection(_field(node, "output")):
            found[last].append(name)
    return found


def _listing(net: Any) -> str:
    net.dumpToPbtxt("net.pbtxt")
    return Path("net.pbtxt").read_text(encoding="utf-8")


def _field(node: str, key: str) -> list[str]:
    return re.findall(rf'^    {key}: "(.*)"$', node, re.MULTILINE)
