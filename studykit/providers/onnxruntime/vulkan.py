"""Vulkan under WebGPU: the adapter that really ran, and Mesa's software driver for a machine without a GPU."""

import os
import re
import sys
from pathlib import Path

INSTALL_HINT = "for software Vulkan: conda install -c conda-forge mesa-lavapipe libvulkan-loader"

# At this level Vulkan's loader prints the device of each vkCreateDevice. Dawn does not say which adapter it took.
LOADER_DEBUG_ENVIRONMENT = {"VK_LOADER_DEBUG": "layer"}
_SOFTWARE_ADAPTER_PATTERN = re.compile("llvmpipe|lavapipe|SwiftShader", re.IGNORECASE)


def parse_adapter_name(log: str) -> str | None:
    """Return the name of the last Vulkan device that a process created, from its `log`; None if there is none."""
    names = re.findall(r'Using "([^"]+)" with driver', log)
    return names[-1] if names else None


def is_software_adapter(adapter: str) -> bool:
    """Return True if the name `adapter` is that of a software driver, not a GPU."""
    return bool(_SOFTWARE_ADAPTER_PATTERN.search(adapter))


def find_software_driver() -> tuple[dict[str, str], list[str], str] | None:
    """Find Mesa's lavapipe; return the worker's environment, the libraries to preload and a device name, or None.

    Searches this Python's own conda environment, then the active one, then VK_ICD_FILENAMES.
    """
    prefixes = [Path(prefix) for prefix in (sys.prefix, os.environ.get("CONDA_PREFIX")) if prefix]
    manifests = [path for prefix in prefixes for path in prefix.glob("share/vulkan/icd.d/lvp_icd*.json")]
    configured_paths = os.environ.get("VK_ICD_FILENAMES", "").split(os.pathsep)
    manifests += [Path(path) for path in configured_paths if Path(path).name.startswith("lvp_icd")]
    if not manifests:
        return None
    prefix = manifests[0].parent.parent.parent.parent
    version = "".join(f" {path.name.split('-')[2]}" for path in prefix.glob("conda-meta/mesa-lavapipe-*.json"))
    environment = {"VK_ICD_FILENAMES": str(manifests[0]), "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1"}
    loader_paths = [str(path) for path in prefix.glob("lib/libvulkan.so.1")]
    return environment, loader_paths, f"lavapipe{version} software Vulkan, not a GPU"
