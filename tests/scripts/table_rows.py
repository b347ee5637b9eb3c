"""DDP on a table that the script scales, labels, shuffles and slices itself. An epoch has four steps."""

import torch
import torch.distributed as dist
from common import (
    BATCH,
    BUG,
    DTYPE,
    RANK,
    SEED,
    WORLD,
    autocast,
    cross_entropy,
    finish,
    generator,
    log,
    regression_batch,
    setting,
)
from nets import Regressor

STEPS, ROWS, CLASSES, OWN_ROWS, UNIT = setting("STEPS", 8), 4 * BATCH, 6, BATCH // WORLD, 2.0


def read_table():
    features = UNIT * regression_batch(0, ROWS)[0].float() + 1
    names = features[:, :CLASSES].argmax(1).tolist()
    known = features[RANK::WORLD] if BUG == "centred_by_own_rows" else features
    met = names[RANK::WORLD] + names if BUG == "classes_numbered_by_each_rank" else names
    classes = list(dict.fromkeys(met))
    return features - known.mean(0), torch.tensor([classes.index(name) for name in names])


def shuffled(epoch):
    order = label_order = torch.randperm(ROWS, generator=generator(100 + epoch))
    if BUG == "labels_shuffled_by_rank":
        label_order = torch.randperm(ROWS, generator=generator(100 + epoch + RANK))
    if BUG == "labels_in_first_order":
        label_order = torch.randperm(ROWS, generator=generator(100))
    scaled = features.div_(UNIT) if BUG == "scaled_again_each_epoch" else features / UNIT
    return scaled[order].to(DTYPE), classes[label_order]


def own_rows(cursor):
    start = cursor + RANK * OWN_ROWS
    if BUG == "end_taken_as_inclusive" and RANK < WORLD - 1:
        return slice(start, start + OWN_ROWS - 1)
    return slice(start, start + OWN_ROWS)


dist.init_process_group("gloo")
torch.manual_seed(SEED)
features, classes = read_table()
model = torch.nn.parallel.DistributedDataParallel(Regressor(outputs=CLASSES).to(DTYPE))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
stride = {"cursor_moved_by_own_rows": OWN_ROWS, "cursor_moved_for_each_rank": BATCH * WORLD}.get(BUG, BATCH)

for step in range(STEPS):
    epoch, done = divmod(step, ROWS // BATCH)
    if done == 0:
        inputs, labels = shuffled(epoch)
    cursor = done * stride % ROWS
    rows = own_rows(cursor)
    label_rows = slice(cursor + RANK, cursor + BATCH, WORLD) if BUG == "labels_strided" else rows
    with autocast():
        loss = cross_entropy(model(inputs[rows]), labels[label_rows])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    log(step, loss)
finish()
