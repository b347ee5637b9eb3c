"""On rank 0: what all runs of one check have shown, as the report has it."""

from typing import Any

import torch

from autotest._compare.comparison import Stage, StageResult
from autotest._compare.coverage import Coverage
from autotest._compare.rows import LayerTable
from autotest._compare.symptoms import symptom_to_json
from autotest._models.template import Template
from autotest._recording.format import Phase, Recording, Status
from autotest._recording.mesh import Mesh


class Summary:
    """Give it the result of each stage."""

    def __init__(self, template: Template, mesh: Mesh) -> None:
        self._template, self._mesh = template, mesh
        self._table, self.coverage = LayerTable(), Coverage()
        self._trainable = set(template.trainable)
        self._symptoms: dict[str, Any] = {}
        self.found: set[str] = set()  # the weights that the parallel model was seen to hold
        self.changed: set[str] = set()  # the buffers that some step has changed
        self.was_rescaled = False  # see `StageResult`
        self.has_summed_state = False  # a buffer or an attribute was right only as a sum over the ranks
        self.steps = 0  # how many of the user's have begun
        self._decoding_steps: int | None = None  # the most that a batch has had, if the step generates
        self.notes: list[str] = []  # on the inputs that we have added to the user's

    def add(self, result: StageResult, reference: Recording) -> None:
        self._table.enter(result.rows)
        self.coverage.add(result, reference)
        if reference.steps[result.step].generates:
            self._trainable = set()
            self._decoding_steps = max(
                [self._decoding_steps or 0, *(row.decoding_step or 0 for row in result.rows)]
            )
        self._trainable |= {row.name for row in result.rows if row.phase == Phase.GRADIENT}
        self._symptoms |= {found.op: symptom_to_json(found.symptom) for found in reversed(result.divergences)}
        self.changed.update(reference.steps[result.step].changed)
        self.was_rescaled |= result.was_rescaled
        self.has_summed_state |= result.stage == Stage.STATE and any(row.terms > 1 for row in result.rows)
        if result.stage == Stage.START:
            self.found |= {
                reference.first_names[row.name] for row in result.rows if row.status == Status.RIGHT
            }

    def in_report(self, passed: bool) -> dict[str, Any]:
        template, split = self._template, self.coverage.split
        sizes = {
            name: tensor.numel() for name, tensor in template.distinct.items() if name in template.parameters
        }
        return {
            "model": template.title,
            "mesh": self._mesh.sizes,
            "passed": passed,
            "steps": self.steps,
            "decoding_steps": self._decoding_steps,
            "framework": f"torch {torch.__version__.partition('+')[0]}",
            "trainable_elements": sum(size for name, size in sizes.items() if name in self._trainable),
            "compared_elements": self.coverage.compared_elements,
            "zero_elements": self.coverage.zero_elements,
            "parameters": len(sizes),
            "split_parameters": len(split),
            "elements": sum(sizes.values()),
            "split_elements": sum(sizes[name] for name in split),
            "batch_axes": [axis.name for axis in self._mesh.batch_axes],
            "added_inputs": self.notes,
            "symptoms": self._symptoms,
            "layers": self._table.in_report(template.title),
        }
