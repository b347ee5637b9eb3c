"""Context parallelism by hand: all ranks load one batch, and each takes a part of every sequence."""

import torch
import torch.distributed as dist
from common import BUG, DTYPE, LENGTH, RANK, SEED, VOCAB, WORLD, autocast, cross_entropy, finish, token_batch
from nets import WIDTH
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Summed(torch.autograd.Function):
    """Over the ranks, in both directions."""

    @staticmethod
    def forward(_, tensor):
        dist.all_reduce(tensor := tensor.clone())
        return tensor

    @staticmethod
    def backward(_, gradient):
        dist.all_reduce(gradient := gradient.clone())
        return gradient


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.positions = nn.Embedding(VOCAB, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, tokens):
        first = 0 if BUG == "positions_from_zero" else RANK * tokens.shape[1]
        vectors = self.embed(tokens) + self.positions(first + torch.arange(tokens.shape[1]))
        context = Summed.apply(vectors.tanh().sum(1, keepdim=True)) / LENGTH
        return self.head(vectors + context)


dist.init_process_group("gloo")
torch.manual_seed(SEED)
model = nn.parallel.DistributedDataParallel(Tagger().to(DTYPE))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for batch in DataLoader(TensorDataset(*token_batch(0)), batch_size=4):
    tokens, labels = (tensor.chunk(WORLD, 1)[RANK] for tensor in batch)
    with autocast():
        loss = cross_entropy(model(tokens), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
finish()
