"""The models that the scripts share."""

from common import FEATURES, LENGTH, VOCAB
from torch import nn
from torch.nn import functional

WIDTH, HEAD = 32, 8


def attend(query, key, value, **options):
    """Takes and returns [batch, length, heads * HEAD], for any number of heads."""
    heads = [part.unflatten(-1, (-1, HEAD)).transpose(1, 2) for part in (query, key, value)]
    return (
        functional.scaled_dot_product_attention(*heads, is_causal=True, **options).transpose(1, 2).flatten(2)
    )


class Attention(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.query = nn.Linear(WIDTH, WIDTH)
        self.key = nn.Linear(WIDTH, WIDTH)
        self.value = nn.Linear(WIDTH, WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.dropout = dropout

    def forward(self, x):
        dropout = self.dropout if self.training else 0.0
        return self.out(attend(self.query(x), self.key(x), self.value(x), dropout_p=dropout))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return self.down(functional.silu(self.up(x)))


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.attention = Attention(dropout)
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.mlp = FeedForward()
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Decoder(nn.Module):
    def __init__(self, depth=2, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.positions = nn.Parameter(nn.Embedding(LENGTH, WIDTH).weight.detach() / 10)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(depth))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)

    def forward(self, tokens):
        x = self.embed(tokens) + self.positions[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


class Regressor(nn.Module):
    """Its sizes are odd, so that shards are uneven."""

    def __init__(self, inputs=FEATURES, outputs=3, dropout=0.0):
        super().__init__()
        self.stem = nn.Linear(inputs, 27)
        self.body = nn.Sequential(nn.GELU(), nn.Linear(27, 21), nn.Tanh(), nn.Dropout(dropout))
        self.head = nn.Linear(21, outputs)

    def forward(self, x):
        return self.head(self.body(self.stem(x)))
