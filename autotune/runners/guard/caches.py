"""Where libraries keep what they download or compile. A search may write there, so that it is done once."""

import contextlib
import getpass
import os
import tempfile

_HUGGING_FACE = {
    "hub": "HF_HUB_CACHE",
    "datasets": "HF_DATASETS_CACHE",
    "modules": "HF_MODULES_CACHE",
    "assets": "HF_ASSETS_CACHE",
    "xet": "HF_XET_CACHE",
}
_VARIABLES = (
    "HUGGINGFACE_HUB_CACHE",
    "TRANSFORMERS_CACHE",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "PYTORCH_KERNEL_CACHE_PATH",
    "NUMBA_CACHE_DIR",
    "MPLCONFIGDIR",
)


def compile_cache() -> dict[str, str]:
    """torch.compile keeps its cache in TMPDIR, which a search replaces. This variable leads it to the usual place."""
    with contextlib.suppress(KeyError, OSError):  # a user without a name
        usual = os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
        return {"TORCHINDUCTOR_CACHE_DIR": usual}
    return {}


def cache_folders(environment: dict[str, str]) -> list[str]:
    """HF_HOME and TORCH_HOME are not among them, as people keep their own models there too."""
    home = environment.get("HOME") or os.path.expanduser("~")
    general = environment.get("XDG_CACHE_HOME") or os.path.join(home, ".cache")
    hugging_face = environment.get("HF_HOME") or os.path.join(general, "huggingface")
    folders = [
        general,
        os.path.join(environment.get("TORCH_HOME") or os.path.join(general, "torch"), "hub"),
        *(environment.get(name) or os.path.join(hugging_face, part) for part, name in _HUGGING_FACE.items()),
        environment.get("TRITON_CACHE_DIR") or os.path.join(environment.get("TRITON_HOME") or home, ".triton"),
        environment.get("CUDA_CACHE_PATH") or os.path.join(home, ".nv"),
        *(environment.get(name) for name in _VARIABLES),
    ]
    return [os.path.expanduser(folder) for folder in folders if folder]
