"""What differs between kinds of device, one file for each. To add one, subclass `Device` and list it here.

Importing this package imports neither torch nor a vendor's package, so `compare` can use it on any machine.
"""

import functools
import os
from typing import Any

from probe.devices.base import Device, read_settings
from probe.devices.cpu import Cpu
from probe.devices.cuda import Cuda
from probe.devices.npu import Npu

__all__ = ["ACCELERATORS", "KNOWN", "Device", "any_is_started", "is_capturing", "named", "read_settings", "settings"]

ACCELERATORS = (Cuda(), Npu(), Device("xpu"))
KNOWN = (Cpu(), *ACCELERATORS)


@functools.cache
def named(name: str) -> Device:
    """The kind of a device such as "cuda" or "npu:1". One that is not known gets the defaults."""
    device_type = name.partition(":")[0]
    return next((device for device in KNOWN if device.type == device_type), Device(device_type))


def any_is_started() -> bool:
    """Whether the program uses an accelerator."""
    return any(device.is_started() for device in ACCELERATORS)


def is_capturing() -> bool:
    """Whether any kind of device is capturing a graph."""
    return any(device.is_capturing() for device in ACCELERATORS)


def settings() -> dict[str, Any]:
    """The variables and switches of this process that can change any device's numbers."""
    found: dict[str, Any] = {}
    for device in KNOWN:
        found |= {name: os.environ[name] for name in device.numerics_variables if name in os.environ}
        found |= device.settings()
    return found
