"""Which device a client trains on, the GPUs that PyTorch can use, and PyTorch's global switches."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import pynvml
import torch
from torch import Tensor, nn

from lipfed_flwr.config.sections import EngineSettings
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.gpu_memory import Gpu
from lipfed_flwr.training.evaluation import EVALUATION_BATCH_SIZE
from lipfed_flwr.training.kernels.fused import kernels_work, use_kernels

_BUILDS = "https://pytorch.org/get-started/locally"
_COPIES_OF_THE_MODEL = 6  # weights, gradients and momentum, and as much again for a method's own
_BACKENDS: Any = torch.backends
_OPERATIONS = (
    *(_BACKENDS.cuda.matmul, _BACKENDS.cudnn.conv, _BACKENDS.cudnn.rnn),
    *(_BACKENDS.mkldnn.matmul, _BACKENDS.mkldnn.conv, _BACKENDS.mkldnn.rnn),
)


def choose_device(setting: str) -> torch.device:
    if setting != "cpu" and not _lacks_code_for_every_card() and torch.cuda.is_available():
        return torch.device("cuda")
    if setting == "cuda":
        raise InputError(
            f"device is cuda, but {_why_no_cuda()}. Set device to auto or cpu to train without it."
        )
    return torch.device("cpu")


def describe_device(device: torch.device) -> str:
    return f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"


def why_slower(device: torch.device, settings: EngineSettings, model: str) -> str:
    """Return a line for each reason why this client trains more slowly than its machine could."""
    if device.type != "cpu":
        return ""
    lines = []
    if _gpu_is_present():
        cause = "device is cpu" if settings.device == "cpu" else _why_no_cuda()
        lines.append(f"A GPU is present but unused, because {cause}.")
    elif settings.device != "cpu" and torch.backends.mps.is_available():
        lines.append("Apple's GPU (MPS) is not supported, so this run trains on the CPU.")
    if settings.cpu_kernels and model in ("lenet", "vgg") and not kernels_work():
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


class Card(NamedTuple):
    name: str
    uuid: str
    capability: tuple[int, int]
    driver_cuda: int
    """The newest major version of CUDA that its driver runs."""
    free: int | None
    """Its free bytes when this process first asked. Not every card tells them."""


@cache
def machine_cards() -> tuple[Card, ...]:
    """Ask the driver's library NVML, which does not start CUDA, so that the caller may still fork.

    It ignores CUDA_VISIBLE_DEVICES, and it works under WSL 2, which has no /dev/nvidia*.
    """
    found = []
    with suppress(pynvml.NVMLError):  # there is no driver
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):  # this card is lost
                found.append(_card(pynvml.nvmlDeviceGetHandleByIndex(index)))
        pynvml.nvmlShutdown()
    return tuple(found)


def _card(handle: object) -> Card:
    free = None
    with suppress(pynvml.NVMLError):
        free = pynvml.nvmlDeviceGetMemoryInfo(handle).free
    return Card(
        pynvml.nvmlDeviceGetName(handle),
        pynvml.nvmlDeviceGetUUID(handle),
        pynvml.nvmlDeviceGetCudaComputeCapability(handle),
        pynvml.nvmlSystemGetCudaDriverVersion() // 1000,
        free,
    )


def _gpu_is_present() -> bool:
    """Tell whether the machine has a CUDA GPU, even if this process cannot use it."""
    return bool(machine_cards()) or torch.cuda.device_count() > 0


def _lacks_code_for_every_card() -> bool:
    """PyTorch calls such a card available, and fails at its first operation."""
    cards = machine_cards()
    return bool(cards) and not any(_has_code_for(card.capability) for card in cards)


def _why_no_cuda() -> str:
    """Return the cause and the way out, as the end of a sentence."""
    cards, built_for = machine_cards(), torch.version.cuda
    if not _gpu_is_present():
        mps = ", and Apple's MPS is not supported" if torch.backends.mps.is_available() else ""
        return f"this machine has no CUDA GPU{mps}"
    if built_for is None:
        return f"this PyTorch was built without CUDA. Install a build with it from {_BUILDS}"
    if _lacks_code_for_every_card():
        return _no_code(cards[0].name, cards[0].capability)
    if cards and cards[0].driver_cuda < int(built_for.split(".")[0]):
        return (
            f"this PyTorch needs a driver for CUDA {built_for}, and yours is for CUDA "
            f"{cards[0].driver_cuda}. Update the NVIDIA driver, or install a build for that CUDA "
            f"from {_BUILDS}"
        )
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return (
            "CUDA_VISIBLE_DEVICES is empty. Flower empties it under `flwr run`, unless you pass "
            "--federation-config 'client-resources-num-gpus=1.0'"
        )
    return "PyTorch cannot see the GPU. Check CUDA_VISIBLE_DEVICES, and the driver with nvidia-smi"


def visible_gpus() -> list[Gpu]:
    """Return the memory of each GPU that workers may get. This process can no longer fork to use one.

    `mem_get_info` would leave a context on each, so it serves only where NVML cannot tell.
    """
    free_of = {card.uuid.removeprefix("GPU-"): card.free for card in machine_cards()}
    gpus = []
    for index in range(torch.cuda.device_count()):
        # CUDA and NVML may number the cards differently.
        card = torch.cuda.get_device_properties(index)
        if not _has_code_for(capability := (card.major, card.minor)):
            raise InputError(
                f"GPU {index} cannot be used, because {_no_code(card.name, capability)}, or name the "
                "other GPUs in CUDA_VISIBLE_DEVICES."
            )
        free = free_of.get(str(card.uuid))
        gpus.append(
            Gpu(*torch.cuda.mem_get_info(index)) if free is None else Gpu(free, card.total_memory)
        )
    return gpus


def training_bytes(model: nn.Module, features: Tensor, batch_size: int) -> int:
    """Estimate generously: 6 x the model + 2 x what a batch saves for backward, or a scoring batch."""
    weights = {parameter.data_ptr() for parameter in model.parameters()}
    saved = [features.nbytes]

    def count(tensor: Tensor) -> Tensor:
        if tensor.data_ptr() not in weights:
            saved.append(tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        model(features)
    activations = max(2 * batch_size * sum(saved), 4 * EVALUATION_BATCH_SIZE * max(saved))
    state = sum(tensor.nbytes for tensor in model.state_dict().values())
    return _COPIES_OF_THE_MODEL * state + activations // len(features)


def _compiled_for() -> list[tuple[str, tuple[int, int]]]:
    """Return PyTorch's targets, such as ("sm", (8, 6)). Its own `get_arch_list` may start CUDA."""
    flags = torch._C._cuda_getArchFlags() if torch.version.cuda else None
    targets = re.findall(r"(sm|compute)_(\d+)", flags or "")
    return [(kind, divmod(int(number), 10)) for kind, number in targets]


def _has_code_for(capability: tuple[int, int]) -> bool:
    """Machine code (sm) runs on later cards of its major version, and PTX (compute) on all later."""
    targets = _compiled_for()
    return not targets or any(
        target <= capability and (kind == "compute" or target[0] == capability[0])
        for kind, target in targets
    )


def _no_code(name: str, capability: tuple[int, int]) -> str:
    oldest = min(target for _, target in _compiled_for())
    age, other = ("old", "an older") if capability < oldest else ("new", "a newer")
    return (
        f"the {name} (compute capability {capability[0]}.{capability[1]}) is too {age} for PyTorch "
        f"{torch.__version__}. Install a build for {other} CUDA from {_BUILDS}"
    )
