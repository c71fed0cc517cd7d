"""Says why an NVIDIA card can't be used, and what to do about it."""

import os
import shutil
import subprocess
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import torch

OLDEST_CAPABILITY = (8, 0)  # the first with bf16 tensor cores


def card() -> str | None:
    """The first card as its driver describes it, whether or not PyTorch can see it."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    if answer.returncode:
        return "NVIDIA driver whose nvidia-smi fails"
    name, _, driver = answer.stdout.partition("\n")[0].partition(", ")
    return f"NVIDIA {name.removeprefix('NVIDIA ')} (driver {driver})"


def problem(triton: bool) -> str | None:
    if torch.version.cuda is None:
        return (
            f"This PyTorch ({torch.__version__}) was built without CUDA. Install a CUDA build of torch, "
            "or use --device cpu."
        )
    try:
        torch.cuda.init()
    except RuntimeError as error:
        reason = str(error).partition("\n")[0].partition(". ")[0]
        if "CUDA_VISIBLE_DEVICES" in os.environ and "driver" not in reason:
            return f"PyTorch says: {reason}. Correct CUDA_VISIBLE_DEVICES, or use --device cpu."
        return (
            f"PyTorch says: {reason}. Install an NVIDIA driver for CUDA {torch.version.cuda} or a torch "
            "built for your driver, or use --device cpu."
        )
    return triton_problem() if triton else None


def triton_problem() -> str | None:
    if (capability := torch.cuda.get_device_capability()) < OLDEST_CAPABILITY:
        return (
            f"The kernels need sm_80 or later, and this card is sm_{capability[0]}{capability[1]}. "
            "Use --kernels reference --dtype fp16, which is slow, or --device cpu."
        )
    if find_spec("triton") is None:
        return (
            "Triton isn't installed. It needs Linux or WSL: pip install triton, or use --kernels reference."
        )
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler. Install gcc or point CC at one, or use --kernels reference."
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists():
        return "Triton needs Python's C headers. Install python3-dev, or use --kernels reference."
    return None
