"""Finding and judging GPUs."""

from types import SimpleNamespace

import pynvml
import pytest
import torch
from support import TINY, plan_for

from lipfed_flwr import InputError
from lipfed_flwr.client.failures import fault_for
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.core.gpu_memory import Gpu
from lipfed_flwr.core.messages import Cause
from lipfed_flwr.training import device
from lipfed_flwr.training.device import Card

GB = 2**30
AUTO, CPU = resolve_settings({"cpu_kernels": False}), torch.device("cpu")
OLD = Card("GTX 1080", "GPU-old", (6, 1), 13, 7 * GB)
NEW = Card("RTX 4090", "GPU-new", (8, 9), 13, 20 * GB)


def test_a_lost_card_is_skipped_and_one_may_not_tell_its_memory(monkeypatch):
    def failing_for(bad, result):
        def function(card):
            if card == bad:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return result(card)

        return function

    driver = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "SystemGetCudaDriverVersion": lambda: 12040,
        "DeviceGetCount": lambda: 3,
        "DeviceGetHandleByIndex": failing_for(1, int),
        "DeviceGetName": str,
        "DeviceGetUUID": str,
        "DeviceGetCudaComputeCapability": lambda card: (7, 5),
        "DeviceGetMemoryInfo": failing_for(2, lambda card: SimpleNamespace(free=GB)),
    }
    for name, function in driver.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)
    found = [
        (card.name, card.driver_cuda, card.free) for card in device.machine_cards.__wrapped__()
    ]
    assert found == [("0", 12, GB), ("2", 12, None)]


@pytest.fixture
def machine(monkeypatch):
    """Return a function that gives the machine cards, and PyTorch a build for CUDA 13."""

    def has(*cards, visible=None, targets="sm_75 sm_80 sm_86 sm_90"):
        seen = cards if visible is None else visible
        properties = [
            SimpleNamespace(
                name=card.name,
                uuid=card.uuid[4:],
                major=card.capability[0],
                minor=card.capability[1],
                total_memory=24 * GB,
            )
            for card in seen
        ]
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(device, "machine_cards", lambda: cards)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch._C, "_cuda_getArchFlags", lambda: targets, raising=False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(seen))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(seen))
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties.__getitem__)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: pytest.fail("a context"))

    return has


@pytest.mark.parametrize(
    ("capability", "targets", "complaint"),
    [
        ((8, 9), "sm_75 sm_86", None),
        ((12, 0), "sm_90a compute_90", None),
        ((10, 3), "sm_100", None),
        ((7, 0), "sm_75 sm_86 compute_86", "too old"),
        ((12, 0), "sm_75 sm_90", "too new"),
    ],
)
def test_a_card_needs_code_for_its_generation(capability, targets, complaint, machine):
    machine(Card("card", "GPU-a", capability, 13, GB), targets=targets)
    chosen = device.choose_device("auto")
    assert (chosen.type == "cuda") == (complaint is None)
    said = device.why_slower(chosen, AUTO, "mlp")
    assert complaint in said if complaint else not said


def test_an_old_card_is_refused_before_the_data_is_opened(machine, monkeypatch):
    machine(OLD)
    monkeypatch.setattr("lipfed_flwr.server.plan.open_data", lambda *_: pytest.fail("too late"))
    with pytest.raises(InputError, match=r"GTX 1080 \(compute capability 6.1\) is too old.*older"):
        plan_for(**TINY | {"device": "cuda"})


def test_an_old_card_beside_a_new_one_is_named_only_if_workers_would_get_it(machine):
    machine(OLD, NEW, visible=[NEW, OLD])
    assert device.choose_device("cuda").type == "cuda"
    with pytest.raises(InputError, match=r"GPU 1 .*GTX 1080.*CUDA_VISIBLE_DEVICES"):
        device.visible_gpus()


def test_an_old_card_that_the_checks_missed_is_not_taken_for_a_lack_of_memory():
    error = RuntimeError("CUDA error: no kernel image is available for execution on the device")
    fault = fault_for(error, is_simulated=True)
    assert fault.cause is Cause.MACHINE and not fault.may_pass


def test_free_memory_is_found_without_a_context_however_cuda_numbers_the_cards(machine):
    other = Card("RTX 4090", "GPU-other", (8, 9), 13, 3 * GB)
    machine(OLD, other, NEW, visible=[NEW, other])
    assert device.visible_gpus() == [Gpu(20 * GB, 24 * GB), Gpu(3 * GB, 24 * GB)]


def test_cuda_tells_the_memory_that_nvml_does_not(machine, monkeypatch):
    machine(visible=[NEW])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (GB, 2 * GB))
    assert device.visible_gpus() == [Gpu(GB, 2 * GB)]


def test_asking_about_the_gpu_does_not_start_cuda(machine, monkeypatch):
    machine(NEW)
    for name in ("is_available", "get_device_properties", "_lazy_init"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: pytest.fail("CUDA was started"))
    on_cpu = AUTO.changed(device="cpu")
    assert "because device is cpu" in device.why_slower(CPU, on_cpu, "mlp")


def test_a_gpu_that_flower_hides_is_noticed(machine, monkeypatch):
    machine(NEW, visible=[])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "--federation-config 'client-resources-num-gpus=1.0'" in device.why_slower(
        CPU, AUTO, "mlp"
    )
    # With an old driver, a share would not help.
    machine(Card("RTX 4090", "GPU-new", (8, 9), 12, GB), visible=[])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "Update the NVIDIA driver" in device.why_slower(CPU, AUTO, "mlp")


def test_apples_gpu_is_said_to_be_unused(machine, monkeypatch):
    machine()
    assert not device.why_slower(CPU, AUTO, "mlp")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert "(MPS) is not supported" in device.why_slower(device.choose_device("auto"), AUTO, "mlp")
    with pytest.raises(InputError, match="MPS is not supported"):
        device.choose_device("cuda")
