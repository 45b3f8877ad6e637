"""Token ids and LoRA: `lipfed run --dataset my_lora:reviews --model my_lora:adapted_encoder`."""

import torch
from torch import nn

VOCABULARY, LENGTH, WIDTH = 1000, 12, 32


def reviews():
    """Made-up texts as a tokenizer gives them. Token 1 or 2 tells the label."""

    def review(label):
        mask = (torch.arange(LENGTH) < torch.randint(3, LENGTH, ())).long()
        ids = torch.randint(3, VOCABULARY, (LENGTH,)) * mask
        ids[:2] = 1 + label
        return {"input_ids": ids, "attention_mask": mask, "label": label}

    return {site: [review(n % 2) for n in range(200)] for site in ("books", "films")}


class LoRA(nn.Module):
    """A frozen linear layer, plus a product of two thin matrices that trains."""

    def __init__(self, layer, rank=2):
        super().__init__()
        self.layer = layer
        self.down = nn.Linear(layer.in_features, rank, bias=False)
        self.up = nn.Linear(rank, layer.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, values):
        return self.layer(values) + self.up(self.down(values))


class AdaptedEncoder(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        # Load your pretrained encoder here.
        self.encoder = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, WIDTH))
        self.encoder.requires_grad_(False)
        self.encoder[1] = LoRA(self.encoder[1])
        self.head = nn.Linear(WIDTH, num_classes)

    def forward(self, input_ids, attention_mask):
        mask = attention_mask[:, :, None]
        return self.head((self.encoder(input_ids) * mask).sum(1) / mask.sum(1).clamp(min=1))


def adapted_encoder(input_shape, num_classes):
    return AdaptedEncoder(num_classes)
