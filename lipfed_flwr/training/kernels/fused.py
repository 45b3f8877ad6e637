"""Run Conv2d, MaxPool2d(2) and ReLU as one C kernel on the CPU.

PyTorch's convolution is slow on few channels, and its backward pass does not know that pooling
leaves at least three quarters of the gradient zero.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from lipfed_flwr.training.kernels.compiler import Kernel, load_kernel
from lipfed_flwr.training.kernels.source import CONVOLVE_AND_POOL

# Beyond these the kernel's unrolled loops take long to compile, and PyTorch catches up.
_MAX_FILTER_SIZE = 800
_MAX_FILTER_SIDE = 7

_enabled = False


def use_kernels(enabled: bool) -> None:
    """Switch the kernels on or off for this process. They start off."""
    global _enabled
    _enabled = enabled


def kernels_work() -> bool:
    """Say whether this machine can compile and load a kernel. Only the first call takes time."""
    smallest = load_kernel(
        CONVOLVE_AND_POOL, INPUTS=1, OUTPUTS=1, HEIGHT=2, WIDTH=2, SIDE=1,
        PAD_Y=0, PAD_X=0, RELU=False, CEIL=False, PLANAR=False,
    )  # fmt: skip
    return smallest is not None


class FusedSequential(nn.Sequential):
    """A Sequential that hands its layers to a kernel where it can, and else to PyTorch."""

    def forward(self, input: Tensor) -> Tensor:
        layers, values = list(self), input
        while layers:
            fused = _fuse_convolution(layers, values) if _enabled else None
            values, used = fused or (layers[0](values), 1)
            del layers[:used]
        return values


def _fuse_convolution(layers: list[Any], images: Tensor) -> tuple[Tensor, int] | None:
    """Return the output of the first layers and their number, or None if no kernel fits them."""
    if not _starts_with(layers, nn.Conv2d, nn.MaxPool2d):
        return None
    convolution, pooling = layers[:2]
    if not _are_plain(images, convolution.weight, convolution.bias):
        return None
    pooled_sides = _pooled_sides(convolution, pooling, images.shape)
    if pooled_sides is None:
        return None
    relu = _starts_with(layers[2:], nn.ReLU)
    used = 3 if relu else 2
    planar = _starts_with(layers[used:], nn.Flatten)  # which then need not copy
    outputs, inputs, side, _ = convolution.weight.shape
    (height, width), (pad_y, pad_x) = images.shape[2:], convolution.padding
    kernel = load_kernel(
        CONVOLVE_AND_POOL, INPUTS=inputs, OUTPUTS=outputs, HEIGHT=height, WIDTH=width, SIDE=side,
        PAD_Y=pad_y, PAD_X=pad_x, RELU=relu, CEIL=pooling.ceil_mode, PLANAR=planar,
    )  # fmt: skip
    if kernel is None:
        return None
    result = _ConvolveAndPool.apply(
        images.contiguous(memory_format=torch.channels_last),
        convolution.weight.contiguous(memory_format=torch.channels_last),
        None if convolution.bias is None else convolution.bias.contiguous(),
        kernel,
        (len(images), outputs, *pooled_sides),
        torch.contiguous_format if planar else torch.channels_last,
        torch.is_grad_enabled(),
    )
    return result, used


def has_hooks(layer: nn.Module) -> bool:
    forward = layer._forward_hooks or layer._forward_pre_hooks
    return bool(forward or layer._backward_hooks or layer._backward_pre_hooks)


def _starts_with(layers: list[Any], *types: type[nn.Module]) -> bool:
    """A subclass or a layer with hooks does not count, since a kernel would skip its code."""
    return len(layers) >= len(types) and all(
        type(layer) is wanted and not has_hooks(layer)
        for layer, wanted in zip(layers, types, strict=False)
    )


def _are_plain(*tensors: Tensor | None) -> bool:
    """Say whether these are float32 values in main memory, with nothing tracing or casting them."""
    if torch.is_autocast_enabled("cpu") or torch._C._are_functorch_transforms_active():
        return False
    if torch.jit.is_tracing() or torch.compiler.is_compiling():
        return False
    return all(
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.dtype is torch.float32
        and tensor.layout is torch.strided
        for tensor in tensors
        if tensor is not None
    )


def _pooled_sides(
    convolution: nn.Conv2d, pooling: nn.MaxPool2d, shape: torch.Size
) -> tuple[int, ...] | None:
    """Return the height and width of the result, or None if the kernel does not cover the case."""
    outputs, inputs, side, other_side = convolution.weight.shape
    if isinstance(convolution.padding, str) or not (
        len(shape) == 4
        and shape[1] == inputs
        and shape.numel() > 0
        and side == other_side <= _MAX_FILTER_SIDE
        and inputs * side * side <= _MAX_FILTER_SIZE
        and (convolution.bias is None or convolution.bias.shape == (outputs,))
        and convolution.stride == convolution.dilation == (1, 1)
        and (convolution.groups, convolution.padding_mode) == (1, "zeros")
        and min(convolution.padding) >= 0
        and (pooling.kernel_size, pooling.stride, pooling.padding, pooling.dilation) == (2, 2, 0, 1)
        and not pooling.return_indices
    ):
        return None
    sides = [n + 2 * pad - side + 1 for n, pad in zip(shape[2:], convolution.padding, strict=True)]
    return tuple((n + pooling.ceil_mode) // 2 for n in sides) if min(sides) >= 2 else None


class _ConvolveAndPool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        images: Tensor,
        filters: Tensor,
        bias: Tensor | None,
        kernel: Kernel,
        shape: tuple[int, ...],
        layout: torch.memory_format,
        training: bool,
    ) -> Tensor:
        result = torch.empty(shape, dtype=images.dtype, device="cpu", memory_format=layout)
        winners = None
        if training:
            winners = images.new_empty(len(images), kernel.size("winner_bytes"), dtype=torch.uint8)
        kernel.run("forward", len(images), images, filters, bias, result, winners)
        ctx.save_for_backward(images, filters, winners)
        ctx.kernel, ctx.layout = kernel, layout
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_result: Tensor) -> tuple[Tensor | None, ...]:
        images, filters, winners = ctx.saved_tensors
        d_result = d_result.contiguous(memory_format=ctx.layout)
        d_images = torch.empty_like(images) if ctx.needs_input_grad[0] else None
        d_filters, d_bias = torch.empty_like(filters), filters.new_zeros(len(filters))
        ctx.kernel.run(
            "backward", len(images), images, filters, winners, d_result, d_images, d_filters, d_bias
        )
        return d_images, d_filters, d_bias if ctx.needs_input_grad[2] else None, *[None] * 4
