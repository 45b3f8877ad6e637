"""The C kernels against PyTorch's own operations."""

import copy

import pytest
import torch
from torch import nn

from lipfed_flwr.training.kernels.compiler import load_kernel
from lipfed_flwr.training.kernels.fused import FusedSequential, kernels_work, use_kernels
from lipfed_flwr.training.networks import lenet


@pytest.fixture(autouse=True)
def _seeded_and_switched_off():
    use_kernels(False)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield
    use_kernels(False)


@pytest.fixture
def compiler():
    if not kernels_work():
        pytest.skip("needs a C compiler")


def is_fused(output):
    nodes = [output.grad_fn]
    for node in nodes:
        nodes += [parent for parent, _ in node.next_functions if parent]
    return any("ConvolveAndPool" in node.name() for node in nodes)


def output_and_gradients(model, images, *, kernels):
    use_kernels(kernels)
    images = images.clone().requires_grad_()
    output = model(images)
    slopes = torch.arange(output.numel()).remainder(7).sub(3).reshape(output.shape).to(output)
    return output, *torch.autograd.grad(output, [images, *model.parameters()], slopes)


def assert_like_pytorch(model, images, *, fused=True, **tolerance):
    actual = output_and_gradients(model, images, kernels=True)
    assert is_fused(actual[0]) == fused
    expected = output_and_gradients(model, images, kernels=False)
    torch.testing.assert_close(actual, expected, **tolerance)


@pytest.mark.parametrize(
    ("shape", "outputs", "side", "padding", "bias", "after", "ceil_mode"),
    [
        ((3, 3, 13, 15), 5, 3, (2, 1), True, [nn.ReLU()], True),
        ((3, 3, 13, 15), 5, 3, (2, 1), True, [nn.ReLU()], False),
        ((1, 20, 9, 8), 50, 5, 0, True, [nn.ReLU(), nn.Flatten()], True),
        ((2, 1, 6, 6), 20, 3, 1, False, [], False),
        ((2, 2, 3, 3), 1, 2, 0, True, [nn.Flatten()], True),
    ],
)
def test_small_integers_match_exactly_with_their_many_ties(
    compiler, shape, outputs, side, padding, bias, after, ceil_mode
):
    convolution = nn.Conv2d(shape[1], outputs, side, padding=padding, bias=bias)
    for parameter in convolution.parameters():
        parameter.data = torch.randint(-1, 2, parameter.shape).float()
    model = FusedSequential(convolution, nn.MaxPool2d(2, ceil_mode=ceil_mode), *after)
    assert_like_pytorch(model, torch.randint(-1, 2, shape).float(), rtol=0, atol=0)


@pytest.mark.parametrize("count", [0, 1, 13])
def test_lenet_matches(compiler, count):
    model = copy.deepcopy(lenet((1, 28, 28), 10))
    assert_like_pytorch(model, torch.randn(count, 1, 28, 28), fused=count > 0)


def test_results_repeat_and_ignore_the_rest_of_the_batch(compiler):
    model, images = lenet((1, 28, 28), 10), torch.randn(9, 1, 28, 28)
    first, second = (output_and_gradients(model, images, kernels=True) for _ in range(2))
    assert all(map(torch.equal, first, second))
    with torch.no_grad():
        assert torch.equal(model[:7](images)[4:], model[:7](images[4:]))
        assert torch.equal(model(images), first[0])


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_non_finite_values_spread_as_in_pytorch(compiler, poison):
    model, images = lenet((1, 28, 28), 10), torch.randn(5, 1, 28, 28)
    for example, (y, x) in enumerate([(0, 0), (0, 27), (27, 0), (27, 27)]):
        images[example, 0, y, x] = poison
    expected = model[:3](images), model(images).isfinite()
    use_kernels(True)
    actual = model[:3](images), model(images).isfinite()
    torch.testing.assert_close(actual, expected, equal_nan=True)
    model[0].weight.data[2, 0, 1, 1] = torch.nan
    assert model(images).isnan().all()


@pytest.mark.parametrize(
    ("options", "pooling"),
    [
        ({"stride": 2}, nn.MaxPool2d(2)),
        ({"dilation": 2}, nn.MaxPool2d(2)),
        ({"groups": 2}, nn.MaxPool2d(2)),
        ({"padding": "same"}, nn.MaxPool2d(2)),
        ({"padding": 1, "padding_mode": "reflect"}, nn.MaxPool2d(2)),
        ({}, nn.MaxPool2d(3)),
    ],
)
def test_other_layers_are_left_to_pytorch(options, pooling):
    model = FusedSequential(nn.Conv2d(2, 4, 3, **options), pooling)
    assert_like_pytorch(model, torch.randn(2, 2, 9, 9), fused=False)


def test_other_tensors_and_hooks_are_left_to_pytorch():
    model, images = lenet((1, 28, 28), 10)[:3], torch.randn(2, 1, 28, 28)
    assert not is_fused(model(images))
    use_kernels(True)
    assert not is_fused(copy.deepcopy(model).double()(images.double()))
    assert not is_fused(copy.deepcopy(model).to("meta")(images.to("meta")))
    with torch.autocast("cpu"):
        assert not is_fused(model(images))
    with pytest.raises(RuntimeError, match="channels"):
        model(torch.randn(2, 3, 28, 28))
    model[0].register_forward_hook(lambda *_: None)
    assert not is_fused(model(images))


@pytest.mark.parametrize("broken", ["no-such-compiler", "false", "true"])
def test_without_a_working_compiler_pytorch_takes_over(monkeypatch, broken):
    monkeypatch.setenv("CC", broken)
    monkeypatch.setattr("lipfed_flwr.training.kernels.fused.load_kernel", load_kernel.__wrapped__)
    assert not kernels_work()
    assert_like_pytorch(lenet((1, 28, 28), 10), torch.randn(2, 1, 28, 28), fused=False)


def test_a_second_process_loads_the_kernel_that_the_first_compiled(monkeypatch, tmp_path):
    monkeypatch.setattr("lipfed_flwr.training.kernels.compiler._CACHE", tmp_path)
    source = "long answer(void) { return N; }"
    assert load_kernel.__wrapped__(source, N=6).size("answer") == 6
    assert load_kernel.__wrapped__(source, N=7).size("answer") == 7
    monkeypatch.setattr("lipfed_flwr.training.kernels.compiler._run", None)
    assert load_kernel.__wrapped__(source, N=6).size("answer") == 6
