"""How many of Ray's workers fit on the cores and GPUs."""

import pytest

from lipfed_flwr import InputError
from lipfed_flwr.core.gpu_memory import Gpu
from lipfed_flwr.engines.ray.resources import share_out

GB = 2**30


@pytest.mark.parametrize(
    ("clients", "cores", "threads", "at_once", "free_gb", "expected"),
    [
        (10, 2, 1, None, [], (2, 0, 10)),
        (1000, 16, 4, None, [], (4, 0, 32)),
        (1000, 128, 1, None, [], (32, 0, 64)),
        (3, 16, 1, None, [], (3, 0, 3)),
        (10, 2, 1, 5, [], (5, 0, 10)),
        # Half of each 24 GB card is for training, and a worker takes 2.3 GB and its context.
        (10, 16, 1, None, [24], (4, 0.25, 10)),
        (10, 16, 1, None, [9], (3, 0.3333, 10)),
        (10, 16, 1, None, [1], (1, 1.0, 8)),
        (10, 16, 1, 10, [1], (10, 0.1, 10)),
        (10, 16, 1, None, [24, 7], (4, 0.5, 10)),
        (5, 16, 1, None, [24] * 4, (4, 1.0, 5)),
        (10, 2, 1, None, [24] * 4, (4, 1.0, 10)),
    ],
)
def test_workers_fit_on_the_machine(clients, cores, threads, at_once, free_gb, expected):
    gpus = [Gpu(free * GB, 24 * GB) for free in free_gb]
    shares = share_out(clients, cores, threads, at_once, gpus, int(2.3 * GB))
    assert (shares.workers, shares.gpus_per_worker, shares.nodes) == expected


def test_a_full_gpu_among_free_ones_is_named():
    with pytest.raises(InputError, match=r"GPU 1 has too little.*CUDA_VISIBLE_DEVICES"):
        share_out(10, 16, 1, None, [Gpu(24 * GB, 24 * GB), Gpu(GB // 2, 24 * GB)])
