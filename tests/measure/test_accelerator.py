"""Accelerators without NVML, with torch's device modules faked."""

import types

import pytest
import torch

from autotune.measure import accelerator
from autotune.profiles import machine as devices
from autotune.profiles.machine import gpu_names, name_by_torch


@pytest.fixture(params=["cuda", "xpu"])
def calls(request, monkeypatch):
    """Four devices, of which the step uses the last and has not made it the current one."""
    calls = []
    backend = types.SimpleNamespace(
        is_initialized=lambda: True,
        device_count=lambda: 4,
        max_memory_allocated=lambda index: 30 * (index == 3),
        memory_reserved=lambda index: 40,
        mem_get_info=lambda index: (60, 100),
        get_device_properties=lambda index: types.SimpleNamespace(uuid=f"uuid-{index}"),
        get_device_name=lambda index: "Instinct MI300X",
        empty_cache=lambda: calls.append("emptied"),
        reset_peak_memory_stats=lambda index: calls.append(f"reset {index}"),
    )
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device(request.param))
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda index: calls.append(f"waited for {index}"))
    monkeypatch.setattr(torch.accelerator, "empty_host_cache", lambda: calls.append("unpinned"), raising=False)
    monkeypatch.setattr(torch, "get_device_module", lambda device: backend)
    monkeypatch.setattr(torch, request.param, backend)
    return calls


def test_the_device_in_use_is_the_one_that_is_waited_for_and_read(calls):
    accelerator.synchronize()
    accelerator.forget_earlier_runs()
    assert calls == ["waited for 3", "emptied", "unpinned", "reset 3"]
    uuid = accelerator.device_uuid(accelerator.step_device())
    assert (uuid, accelerator.peak_share(), accelerator.can_pin()) == ("uuid-3", 0.3, True)


def test_torch_names_a_device_that_nvml_does_not_know(calls, monkeypatch):
    monkeypatch.setattr(devices, "_by_nvml", lambda visible: (None, None))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert gpu_names.__wrapped__() == ("Instinct MI300X", None)


def test_mps_is_waited_for_and_cannot_pin(monkeypatch):
    waited = []
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mps"))
    monkeypatch.setattr(torch.accelerator, "synchronize", waited.append)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 5)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    accelerator.synchronize()
    assert (waited, accelerator.device_uuid(0), accelerator.can_pin()) == ([0], "", False)
    assert not accelerator.StepEvents(int).is_recording
    assert name_by_torch(torch) == "MPS"
