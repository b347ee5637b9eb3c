"""Epochs over a DistributedSampler: a fixed batch per device, dynamic padding, a schedule by the loader."""

import torch
import torch.distributed as dist
from common import BUG, DTYPE, RANK, SEED, VOCAB, autocast, cross_entropy, finish, generator, log, setting
from nets import Regressor
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

EPOCHS, PER_DEVICE, WORKERS, CLASSES = 3, 4, setting("WORKERS", 0), 5


class Sentences(Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        words = torch.randint(1, VOCAB, (3 + index * 7 % 11,), generator=generator(index))
        return words, words[0] % CLASSES


def pad(samples):
    sentences, labels = zip(*samples, strict=True)
    if BUG == "sorted_without_labels":
        sentences = sorted(sentences, key=len, reverse=True)
    if BUG == "truncated":
        sentences = [words[:12] for words in sentences]
    return {"words": nn.utils.rnn.pad_sequence(sentences, batch_first=True), "labels": torch.stack(labels)}


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 16)
        self.classify = Regressor(16, CLASSES)

    def forward(self, words, mask):
        if BUG == "padding_pooled":
            return self.classify(self.embed(words).mean(1))
        return self.classify((self.embed(words) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


dist.init_process_group("gloo")
torch.manual_seed(SEED)
dataset = Sentences()
sampler = DistributedSampler(
    dataset,
    shuffle=bool(setting("SHUFFLE", 1)),
    seed=SEED + RANK if BUG == "sampler_seeded_by_rank" else SEED,
)
order = {"shuffle": True} if BUG == "no_sampler" else {"sampler": sampler}
loader = DataLoader(
    dataset, PER_DEVICE, collate_fn=pad, num_workers=WORKERS, persistent_workers=WORKERS > 1, **order
)
model = nn.parallel.DistributedDataParallel(Classifier().to(DTYPE))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
per_epoch = len(dataset) // PER_DEVICE if BUG == "schedule_by_dataset" else len(loader)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.2, EPOCHS * per_epoch)

for epoch in range(EPOCHS):
    if BUG != "no_set_epoch":
        sampler.set_epoch(epoch)
    for step, batch in enumerate(loader, epoch * len(loader)):
        with autocast():
            loss = cross_entropy(model(batch["words"], mask=batch["words"] != 0), batch["labels"])
        loss.backward()
        optimizer.step()
        if BUG != "schedule_per_epoch" or (step + 1) % len(loader) == 0:
            schedule.step()
        optimizer.zero_grad()
        log(step, loss)
finish()
