"""Why torch cannot use a GPU that is there, and which torch could. Only the driver's own tool can see such a GPU."""

import os
import subprocess
from pathlib import Path

import torch

PCI_DEVICES = Path("/sys/bus/pci/devices")
NVIDIA, DISPLAY_CONTROLLER = "0x10de", "0x03"

LEAST_DRIVER = {13: 580, 12: 525}
"""For each major version of CUDA."""
BUILDS = {"2.13.0+cu130": (580, 7.5, 12.9), "2.13.0+cu126": (525, 5.0, 9.9), "2.11.0+cu128": (570, 7.5, 12.9)}
"""The least driver, and the range of compute capabilities. The third is the last for Blackwell on CUDA 12."""


def has_kernels_for(index: int) -> bool:
    """A GPU runs the binaries of its own generation, up to its own version, and PTX for any older GPU."""
    if torch.version.cuda is None or not (targets := torch.cuda.get_arch_list()):
        return True
    major, minor = torch.cuda.get_device_capability(index)
    built = ((kind, int(number.rstrip("af"))) for kind, number in (target.split("_") for target in targets))
    return any(n <= 10 * major + minor and (kind == "compute" or n // 10 == major) for kind, n in built)


def unusable_gpu() -> str | None:
    """For a process in which torch has no GPU: what is amiss, if the machine has one and nobody has hidden it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, errors="replace", timeout=30, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return _without_driver("there is no nvidia-smi" if isinstance(error, OSError) else "nvidia-smi hangs")
    if answer.returncode == 6:  # it found no GPU, as in a job that was given none
        return None
    said = (answer.stdout or answer.stderr).strip().partition("\n")[0]
    try:
        name, driver, capability = said.rsplit(", ", 2)
        return _mismatch(name, driver, float(capability))
    except ValueError:
        return _without_driver(f"nvidia-smi says {said!r}")


def _without_driver(sign: str) -> str | None:
    def is_gpu(device: Path) -> bool:
        vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
        return vendor.startswith(NVIDIA) and kind.startswith(DISPLAY_CONTROLLER)

    if not any(map(is_gpu, PCI_DEVICES.glob("*"))):
        return None
    return (
        f"this machine has an NVIDIA GPU, but no working driver: {sign}. Install driver {LEAST_DRIVER[13]} or later; "
        "a container needs --gpus or --nv"
    )


def _mismatch(name: str, driver: str, capability: float) -> str:
    release, cuda = int(driver.partition(".")[0]), torch.version.cuda
    gpu = f"this machine has an NVIDIA GPU ({name}, driver {driver}), but torch {torch.__version__}"
    if cuda is None:
        fault = "was built without CUDA"
    elif release < (needed := LEAST_DRIVER.get(int(cuda.partition(".")[0]), 0)):
        fault = f"was built for CUDA {cuda}, which needs driver {needed} or later"
    elif torch.cuda.is_available():
        fault = f"has no kernels for its compute capability, {capability}"
    else:
        return f"{gpu} cannot reach it, though it suits that driver; see torch's warning, and CUDA_VISIBLE_DEVICES"
    for version, (least_driver, oldest, newest) in BUILDS.items():
        if release >= least_driver and oldest <= capability <= newest:
            index = f"https://download.pytorch.org/whl/{version.partition('+')[2]}"
            commands = f"`make install TORCH={version}`, or `pip install torch=={version} --index-url {index}`"
            return f"{gpu} {fault}. torch {version} would work: {commands}"
    return f"{gpu} {fault}. Any torch from 2.11 on needs driver {LEAST_DRIVER[12]} and compute capability 5.0, or later"
