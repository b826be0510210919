"""Tiny models, with sizes that no world size divides."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 7
VOCABULARY = 7


class Block(nn.Module):
    def __init__(self, width=WIDTH, hidden=19):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Stack(nn.Module):
    """`run(stack, x, ...)` replaces the plain loop over the blocks."""

    def __init__(self, run=None, depth=4, block=Block, width=WIDTH):
        super().__init__()
        self.run = run
        self.first = nn.Linear(WIDTH, width)
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.head = nn.Linear(width, 3)

    def forward(self, x, *arguments):
        x = self.first(x)
        if self.run:
            return self.head(self.run(self, x, *arguments))
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class TiedLanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def next_token_loss(model, turn):
    tokens = turn.tokens(VOCABULARY, 3, 6)
    return F.cross_entropy(model(tokens[:, :-1]).float().flatten(0, 1), tokens[:, 1:].flatten())


class Weights(nn.Module):
    """Bare parameters. The loss is linear in them, so a test can choose the gradient exactly."""

    def __init__(self, **shapes):
        super().__init__()
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(torch.ones(shape)))

    def forward(self, **gradients):
        return sum((getattr(self, name).float() * gradient).sum() for name, gradient in gradients.items())
