"""Name this machine's accelerator, without initialising it in this process."""

import contextlib
import functools
import os
import subprocess
import sys
from typing import Any

# Where one of these exists, torch may have an accelerator that NVML does not show.
_DRIVER_FILES = ("/dev/kfd", "/dev/nvidiactl", "/dev/dxg")
_ASK = "import torch; from autotune.devices import name_by_torch; print(name_by_torch(torch))"


@functools.cache
def gpu_names() -> tuple[str | None, str | None]:
    """Its name, and the one under which earlier profiles may have it: NVML's for the whole GPU, or none."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    if not visible or visible.startswith("-"):
        return None, None
    name, earlier = _by_nvml(visible)
    return name or _by_torch(), earlier


def _by_nvml(visible: str) -> tuple[str | None, str | None]:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None, None
    count, names, chosen, own = 0, [], [], None
    with contextlib.suppress(pynvml.NVMLError):
        count = pynvml.nvmlDeviceGetCount()
    for index in range(count):
        with contextlib.suppress(pynvml.NVMLError):  # a job may have no permission for its neighbours' GPUs
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            is_ours = visible == str(index) or pynvml.nvmlDeviceGetUUID(handle).startswith(visible)
            names.append(str(pynvml.nvmlDeviceGetName(handle)))
            chosen += names[-1:] * is_ours
    if visible.startswith("MIG-"):
        with contextlib.suppress(pynvml.NVMLError):
            own = str(pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByUUID(visible)))
    pynvml.nvmlShutdown()
    whole = next(iter(chosen or names), None)
    return own or whole, whole if len(names) == count else None


def name_by_torch(torch: Any) -> str:
    """Empty if there is none. This initialises the device's runtime."""
    if not torch.accelerator.is_available():
        return ""
    kind = torch.accelerator.current_accelerator().type
    backend = torch.get_device_module(kind)
    return str(backend.get_device_name(0)) if hasattr(backend, "get_device_name") else kind.upper()


def _by_torch() -> str | None:
    if torch := sys.modules.get("torch"):
        kinds = [getattr(torch, kind) for kind in ("cuda", "xpu")]
        if sys.platform == "darwin" or any(kind.is_initialized() for kind in kinds):
            return name_by_torch(torch) or None
    build = torch.__version__ if torch else _installed_torch()
    if "+cpu" in build or not (sys.platform == "darwin" or "xpu" in build or any(map(os.path.exists, _DRIVER_FILES))):
        return None
    # In a process of its own: after it, this one could not fork ranks that use the device.
    plain = {name: value for name, value in os.environ.items() if not name.startswith("_AUTOTUNE")}
    answer = subprocess.run([sys.executable, "-c", _ASK], capture_output=True, text=True, env=plain)
    return answer.stdout.rstrip("\n").rpartition("\n")[2] or None


def _installed_torch() -> str:
    import importlib.metadata

    return importlib.metadata.version("torch")
