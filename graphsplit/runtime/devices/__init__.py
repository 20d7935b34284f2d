"""Device graphs: a small interface, implemented for CUDA and as a simulation."""

import functools

import torch

from graphsplit.runtime.devices.cuda import CudaDevice
from graphsplit.runtime.devices.interface import Device, Pool
from graphsplit.runtime.devices.simulated import SimulatedDevice

__all__ = ["Device", "Pool", "graph_device", "has_graphs"]


def has_graphs(device: torch.device, simulate: bool) -> bool:
    return device.type == "cuda" or (simulate and device.type != "meta")


@functools.cache
def graph_device(device: torch.device, simulate: bool) -> Device:
    """The one `Device` that every model on `device` shares."""
    return SimulatedDevice(device) if simulate else CudaDevice(device)
