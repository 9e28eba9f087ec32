"""Making OpenGL draw on the GPU that CUDA was told to use. EGL numbers the cards in its own way."""

import ctypes
import os

from abreast.hardware.machine import Gpu

_CUDA_DEVICE = 0x323A  # EGL_CUDA_DEVICE_NV, from the extension EGL_NV_device_cuda
_MOST_DEVICES = 64
_READERS = ("EGL_DEVICE_ID", "MUJOCO_EGL_DEVICE_ID")  # pyrender's name for it, and MuJoCo's


def only_gpu(gpu: Gpu) -> dict[str, str]:
    """The environment of a process that is to see this one alone."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    name = (gpu.card and gpu.card.uuid) or (
        visible.split(",")[gpu.index].strip() if visible else str(gpu.index)
    )
    return {"CUDA_VISIBLE_DEVICES": name, "ABREAST_RENDER_GPU": name}


def point_egl_at_gpu() -> None:
    """In a process that was started with `only_gpu`. Its card is the one that EGL knows as CUDA's first."""
    if "ABREAST_RENDER_GPU" not in os.environ:
        return
    try:
        find = ctypes.CDLL("libEGL.so.1").eglGetProcAddress
    except OSError:  # then nothing will draw through it
        return
    find.restype, pointer = ctypes.c_void_p, ctypes.c_void_p
    listing, asking = find(b"eglQueryDevicesEXT"), find(b"eglQueryDeviceAttribEXT")
    if not (listing and asking):
        return
    devices, count, ordinal = (pointer * _MOST_DEVICES)(), ctypes.c_int(), ctypes.c_ssize_t()
    ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_int, pointer, pointer)(listing)(
        _MOST_DEVICES, devices, ctypes.byref(count)
    )
    attribute = ctypes.CFUNCTYPE(ctypes.c_uint, pointer, ctypes.c_int, pointer)(asking)
    for number, device in enumerate(devices[: count.value]):
        if attribute(device, _CUDA_DEVICE, ctypes.byref(ordinal)) and ordinal.value == 0:
            os.environ.update(dict.fromkeys(_READERS, str(number)))
            return
