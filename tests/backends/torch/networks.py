"""Small but real models, each with a batch and a place to plant a bug."""

import torch
from torch import nn
from torch.nn import functional as F

VOCABULARY, WIDTH = 11, 16


class Transformer(nn.Module):
    def __init__(self, plant):
        super().__init__()
        self.plant = plant
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        hidden = self.embed(tokens)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(self.plant(hidden[:, -1]))

    @staticmethod
    def batch():
        return torch.randint(VOCABULARY, (4, 5))


class ResNet(nn.Module):
    def __init__(self, plant):
        super().__init__()
        self.plant = plant
        self.stem = nn.Sequential(*self._convolution(3), nn.ReLU(inplace=True), nn.MaxPool2d(2))
        self.block = nn.Sequential(*self._convolution(WIDTH), nn.ReLU(), *self._convolution(WIDTH))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    @staticmethod
    def _convolution(channels):
        return nn.Conv2d(channels, WIDTH, 3, padding=1, bias=False), nn.BatchNorm2d(WIDTH)

    def forward(self, images):
        hidden = self.stem(images)
        hidden = F.relu(hidden + self.block(hidden))
        return self.head(self.plant(F.adaptive_avg_pool2d(hidden, 1).flatten(1)))

    @staticmethod
    def batch():
        return torch.randn(4, 3, 8, 8)


class Lstm(nn.Module):
    def __init__(self, plant):
        super().__init__()
        self.plant = plant
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH, num_layers=2, dropout=0.1, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        hidden, _ = self.lstm(self.embed(tokens))
        return self.head(self.plant(hidden[:, -1]))

    batch = staticmethod(Transformer.batch)


NETWORKS = [Transformer, ResNet, Lstm]


def training(network, device, plant=lambda hidden: hidden):
    """A model on the device, and a function that takes one optimiser step and gives the loss."""
    torch.default_generator.manual_seed(0)
    model = network(plant).to(device)
    inputs, labels = network.batch().to(device), torch.arange(4, device=device)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)

    def step():
        optimiser.zero_grad()
        loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        return loss.detach()

    return model, step
