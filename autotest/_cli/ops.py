"""What `sweep` and `fuzz` share: the ops that the command line names, and the workers that call them."""

import functools
from typing import Any

from autotest._catalog.opinfo import Subject, select
from autotest._cli.campaign import Campaign
from autotest._engine.joining import slow_imports
from autotest._explore import worker
from autotest._ranks.zygote import Zygote


class OpCampaign(Campaign):
    """A command whose subjects are OpInfos."""

    def choose(self) -> Any:
        given = self.arguments
        self.selection = {"patterns": given.ops, "modules": given.modules, "ops_from": given.ops_from}
        self.subjects = self.chosen()
        return [subject.name for subject in self.subjects]

    def chosen(self) -> list[Subject]:
        return select(**self.selection)

    def zygote(self) -> Zygote:
        work = functools.partial(worker.work, subjects=self.subjects)
        return Zygote(work, f"{worker.__name__}:work", slow_imports([self.target]))

    def details(self) -> dict[str, Any]:
        return {"selection": self.selection}

    def replay_flags(self) -> list[str]:
        return [*self.arguments.ops, *(f"--ops-from={module}" for module in self.arguments.ops_from)]
