"""The model in `tests/data/encoder-int8.tflite`, which has the patterns that converters rewrite.

`python tests/analysis/litert_encoder.py OUTPUT` writes the file again. It needs litert-torch.
"""

import sys

import numpy as np
import torch
from torch import nn

TOKEN_IDS = torch.tensor([[3, 1, 4, 1, 5, 9], [2, 6, 5, 3, 5, 8]])


class GatedBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate = nn.LayerNorm(32), nn.Hardsigmoid()
        self.value, self.score, self.down = (nn.Linear(32, 32) for _ in range(3))

    def forward(self, values):
        hidden = self.norm(values)
        return hidden + self.down(self.value(hidden) * self.gate(self.score(hidden)))


class TokenEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(10, 32), nn.Embedding(6, 32)
        self.layers = nn.ModuleList([GatedBlock(), GatedBlock()])
        generator = np.random.default_rng(0)
        for parameter in self.parameters():
            parameter.data = torch.tensor(generator.normal(0, 0.5, parameter.shape)).float()
        self.eval()

    def forward(self, token_ids):
        values = self.words(token_ids) + self.positions(torch.arange(6).expand(2, 6))
        for layer in self.layers:
            values = layer(values)
        return values


if __name__ == "__main__":
    import litert_torch
    from ai_edge_quantizer import quantizer, recipe

    litert_torch.convert(TokenEncoder(), (TOKEN_IDS,)).export(sys.argv[1])
    converter = quantizer.Quantizer(sys.argv[1], recipe.dynamic_wi8_afp32())
    converter.quantize().export_model(sys.argv[1], overwrite=True)
