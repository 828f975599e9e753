"""Made-up results of runs on data sets."""

import base64
import io

from PIL import Image

from normcheck.schema.results import DataSetUse, DeviceCheck, Diagnosis, LayerError, MetricResult, Remedy
from support.stored import result

DATASET = {"filename": "val.zip", "sha256": "d" * 64}


def file(letter, filename=None):
    return {"filename": filename or f"{letter}.onnx", "sha256": letter * 64}


def picture(kind="png"):
    Image.new("L", (8, 8)).save(content := io.BytesIO(), kind)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def metric(value=0.915, reference=0.975, name="top1", **more):
    """It is judged as the gate would, on an interval of half a point to each side and with one point allowed."""
    judged = {}
    if reference is not None:
        drop = reference - value
        passed = False if drop - 0.005 > 0.01 else True if drop + 0.005 < 0.01 else None
        judged = {"drop": drop, "interval": (drop - 0.005, drop + 0.005), "max_drop": 0.01, "passed": passed}
        judged |= {"against": "float.onnx on onnx:cpu", "message": f"The gate gave {passed} for {name}."}
    return MetricResult(**{"name": name, "value": value, "reference": reference, "samples": 540} | judged | more)


def use(**more):
    return DataSetUse(**{"name": "val", "key": "k" * 64, "samples": 540, "total": 540, "batch_size": 1} | more)


def layers(*nodes):
    """The layers, worst first. Keeping the first two in float helps."""
    ranked = [
        LayerError(node=node, operator="Conv", l2_rel=0.4 / n**2, snr_db=6.5 * n, clipped=0.125 / n)
        for n, node in enumerate(nodes, 1)
    ]
    remedy = {"metric": "top1", "drop_before": 0.061, "drop_after": 0.003, "samples": 200, "enough": True}
    remedy = Remedy(nodes_to_exclude=nodes[:2], **remedy)
    return Diagnosis(cause="precision", message="Quantisation hurts.", layers=ranked, remedy=remedy)


def measured(*metrics, p50=None, device="pass", dataset=None, outcome=None, **more):
    passed = {one.passed for one in metrics if one.reference is not None}
    worst = "mismatch" if False in passed else "inconclusive" if None in passed else "pass"
    check = DeviceCheck(outcome=device, message=f"The device gave {device}.")
    outcome = outcome or (worst if device == "pass" else device)
    return result(outcome, p50, metrics=list(metrics), dataset=dataset or use(), device_check=check, **more)
