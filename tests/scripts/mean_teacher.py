"""One process with much to restore on --resume: running statistics, an averaged teacher and a ramp."""

import argparse
import copy
from pathlib import Path

import torch
from common import BUG, DTYPE, FEATURES, SEED, autocast, log, regression_batch, setting, squared_error
from nets import Regressor

STEPS, SAVE_AFTER = setting("STEPS", 7), 4
parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--resume", action="store_true")
arguments = parser.parse_args()


class Centred(Regressor):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(FEATURES), persistent=BUG != "buffer_not_saved")

    def forward(self, x):
        if self.training:
            self.centre.lerp_(x.mean(0), 0.1)
        return super().forward(x - self.centre)


def save(step):
    parts = {"student": student, "teacher": teacher, "optimizer": optimizer, "schedule": schedule}
    state = {name: part.state_dict() for name, part in parts.items()}
    state["start"] = step if BUG == "last_batch_again" else step + 1
    torch.save(state, arguments.out / "last.pt")


def load():
    state = torch.load(arguments.out / "last.pt")
    student.load_state_dict(state["teacher" if BUG == "student_from_teacher" else "student"])
    teacher.load_state_dict(state["student" if BUG == "teacher_from_student" else "teacher"])
    optimizer.load_state_dict(state["optimizer"])
    schedule.load_state_dict(state["schedule"])
    if BUG == "schedule_stepped_on_load":
        schedule.step()
    return state["start"]


torch.manual_seed(SEED)
student = Centred().to(DTYPE)
teacher = copy.deepcopy(student).requires_grad_(False).eval()
optimizer = torch.optim.SGD(student.parameters(), lr=0.2, momentum=0.9)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
start = load() if arguments.resume else 0

for step in range(start, STEPS):
    inputs, targets = regression_batch(step)
    with autocast():
        outputs, taught = student(inputs), teacher(inputs)
    ramp = (step - start if BUG == "ramp_begun_again" else step) / 20
    loss = squared_error(outputs, targets) + ramp * squared_error(outputs, taught)
    loss.backward()
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    for mean, parameter in zip(teacher.parameters(), student.parameters(), strict=True):
        mean.lerp_(parameter.detach(), 0.3)
    log(step, loss)
    if step + 1 == SAVE_AFTER:
        save(step)
