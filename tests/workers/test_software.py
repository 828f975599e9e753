"""A worker whose GPU has turned into a software one."""

import threading

import pytest

from normcheck.sandbox.local import LocalTransport
from normcheck_workers.canary import Canary, built_in_job
from normcheck_workers.device_engine import DeviceEngine
from normcheck_workers.offers import NativeCode, make_offers
from support.devices import probe_once

TARGET = "onnxruntime:webgpu"


def test_the_canary_accepts_a_software_device_only_if_that_is_what_the_worker_offers(tmp_path):
    [device] = (one for one in probe_once(["webgpu"]) if one.target == TARGET)
    if not device.software:
        pytest.skip(device.reason or "this is a real GPU")
    jobs, passed = [built_in_job(tmp_path, TARGET)], {}
    for software in (True, False):
        [offer] = make_offers([device.model_copy(update={"software": software})], NativeCode())
        canary = Canary(DeviceEngine(offer, NativeCode(), LocalTransport()), jobs)
        passed[software] = canary.check([TARGET], threading.Event()).passed
    assert passed == {True: True, False: False}
