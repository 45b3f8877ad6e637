"""Data of your own: `lipfed run --dataset my_data:two_clinics`, from this folder."""

import torch
from torch.utils.data import TensorDataset


def two_clinics():
    """Made-up measurements, which are noisier at one site."""
    sites = {}
    for name, noise in {"north": 0.5, "south": 2.0}.items():
        labels = torch.randint(2, (300,))
        sites[name] = TensorDataset(labels[:, None] + noise * torch.randn(300, 4), labels)
    return sites


def flower_partitions():
    from datasets import load_dataset
    from flwr_datasets.partitioner import DirichletPartitioner

    partitioner = DirichletPartitioner(3, partition_by="label", alpha=1.0, seed=0)
    partitioner.dataset = load_dataset("imagefolder", data_dir="photos", split="train")
    return [partitioner.load_partition(k) for k in range(3)]
