"""Which device a client trains on."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from lipfed_flwr.config.sections import EngineSettings
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.training.gpus import gpu_is_present, lacks_code_for_every_card, why_no_cuda
from lipfed_flwr.training.kernels.fused import kernels_work, use_kernels

_BACKENDS: Any = torch.backends
_OPERATIONS = (
    *(_BACKENDS.cuda.matmul, _BACKENDS.cudnn.conv, _BACKENDS.cudnn.rnn),
    *(_BACKENDS.mkldnn.matmul, _BACKENDS.mkldnn.conv, _BACKENDS.mkldnn.rnn),
)


def choose_device(setting: str) -> torch.device:
    if setting == "cpu":
        return torch.device("cpu")
    if not lacks_code_for_every_card() and torch.cuda.is_available():
        return torch.device("cuda")
    if setting == "cuda":
        raise InputError(
            f"device is cuda, but {why_no_cuda()}. Set device to auto or cpu to train without it."
        )
    return torch.device("cpu")


def describe_device(device: torch.device) -> str:
    return f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"


def why_slower(device: torch.device, settings: EngineSettings, model: str) -> str:
    """Return a line for each reason why this client trains more slowly than its machine could."""
    lines = []
    if device.type == "cpu" and gpu_is_present():
        cause = "device is cpu" if settings.device == "cpu" else why_no_cuda()
        lines.append(f"A GPU is present but unused, because {cause}.")
    elif device.type == "cpu" and settings.device != "cpu" and torch.backends.mps.is_available():
        lines.append("Apple's GPU (MPS) is not supported, so this run trains on the CPU.")
    wants_kernels = settings.cpu_kernels and model in ("lenet", "vgg")
    if device.type == "cpu" and wants_kernels and not kernels_work():
        lines.append(
            "No C compiler works here, so convolutions are slower and differ in their last bits. "
            "Install gcc or clang, or set cpu-kernels to false."
        )
    return "\n".join(lines)


def make_repeatable(threads: int, device: torch.device) -> None:
    """Fix what would otherwise differ between launchers and change a result's bits."""
    torch.set_num_threads(threads)
    _set_precisions(["ieee"] * len(_OPERATIONS))  # by default, a GPU's convolutions drop 13 bits
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.set_deterministic_debug_mode("warn")  # a user's layer may have no such form


def _set_precisions(precisions: Sequence[str]) -> None:
    """PyTorch has two sets of switches, and reading the older one raises if they disagree."""
    products, convolutions, _, on_cpu, *_ = precisions
    older = "medium" if on_cpu == "bf16" else "high" if products == "tf32" else "highest"
    torch.set_float32_matmul_precision(older)
    torch.backends.cudnn.allow_tf32 = convolutions == "tf32"
    for operation, precision in zip(_OPERATIONS, precisions, strict=True):
        operation.fp32_precision = precision


@contextmanager
def fresh_torch_state() -> Iterator[None]:
    """Give PyTorch a new process's settings, and afterwards give the caller its own back."""
    cudnn, threads, dtype = torch.backends.cudnn, torch.get_num_threads(), torch.get_default_dtype()
    flags, mode = (cudnn.deterministic, cudnn.benchmark), torch.get_deterministic_debug_mode()
    precisions = [operation.fp32_precision for operation in _OPERATIONS]
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        torch.set_default_dtype(torch.float32)
        with torch.random.fork_rng(devices=gpus), torch.enable_grad():
            yield
    finally:
        cudnn.deterministic, cudnn.benchmark = flags
        torch.set_deterministic_debug_mode(mode)
        torch.set_num_threads(threads)
        torch.set_default_dtype(dtype)
        _set_precisions(precisions)
        use_kernels(False)
