"""A standalone script for a finding: it fails while the bug is there, and exits 0 once it is fixed."""

import operator
import sys
import textwrap
from collections.abc import Callable
from typing import Any

import torch

from autotest._core.findings import SILENT_KINDS
from autotest._core.objects.modules import WithModules, call_first
from autotest._core.objects.tree import leaves
from autotest._core.world import world
from autotest._draw.meshes import ranks_needed
from autotest._oracle.evidence.kinds import OverwrittenGradient, WrongDraw, WrongTensor
from autotest._oracle.judge import Proven
from autotest._program import device_arguments
from autotest._program.edges import Edge
from autotest._program.graph import Graph
from autotest._program.steps import Call, Excerpt, Place, Redistribution, Section, Step, Var, variables
from autotest._report.scripts import arguments as script_arguments
from autotest._report.scripts import endings as script_endings
from autotest._report.scripts import frame as script_frame
from autotest._report.scripts import graph as script_graph
from autotest._report.scripts import rules as script_rules
from autotest._report.scripts.source import Name, Source, Unscriptable, tensor_source
from autotest.placement import Layout, Placement, members
from autotest.targets.mapping import Counterpart
from autotest.targets.protocol import Target

_PATIENCE = 60  # seconds, for a script that may hang


def describe(proven: Proven, excerpts: list[Excerpt], target: Target, test: Callable[..., Any]) -> None:
    """Fill in the finding's call, and its script or the reason why it has none."""
    finding, (program, kept) = proven.finding, excerpts[-1]
    step = program[kept[-1] if proven.blamed is None else proven.blamed]
    if isinstance(step, Call) and isinstance(step.op.reference, Graph):
        finding.call = f"graph({Source(None).arguments(step.args, {})})"
    elif isinstance(step, Call) and not isinstance(step.op.reference, Redistribution):
        function = getattr(step.op.reference, "function", step.op.reference)
        finding.call = Source(None, lenient=True).call(function, step.args, step.kwargs)[:300]
    elif isinstance(step, Call):
        finding.call = f"{step.reads[0].key}.to_global(sbp={list(step.op.reference.layout.sbp)})"  # type: ignore[attr-defined]
    if isinstance(step, Call):
        names = [
            [var.key for var in group] for group in (step.reads, dict.fromkeys([*step.reads, *step.changed]))
        ]
        finding.input_names = next((group for group in names if len(group) == len(finding.inputs)), [])
    source = Source(sys.modules.get(test.__module__), rules=target.sharding_rules)
    try:
        source.import_unless_torchs(proven.rule_module)
        finding.script = _Script(proven, target, source).write(excerpts)
    except Unscriptable as why:
        finding.no_script = str(why)


class _Script:
    """Writes the script of one finding: a `program` that runs plain or sharded, and a check of the two."""

    def __init__(self, proven: Proven, target: Target, source: Source) -> None:
        self.proven, self.finding, self.target, self.source = proven, proven.finding, target, source
        self.key, self.is_random = proven.evidence.key, isinstance(proven.evidence, WrongDraw)
        self.meshes: dict[Placement, str] = {}
        self.short: Any = getattr(target.script, "SHORT", None)
        self.custom = self.distributes = False
        self.on_device = False  # the plain run is there too, since each device has its own rules for autocast
        self.follows = False  # the plain run takes over the sharded run's open choices

    def write(self, excerpts: list[Excerpt]) -> str:
        lines: list[str] = []
        steps = (step for program, kept in excerpts for at, step in enumerate(program) if at in kept)
        self.on_device = world.device != "cpu" and any(map(_casts, steps))
        for number, (program, kept) in enumerate(excerpts):
            last = number == len(excerpts) - 1
            if len(excerpts) > 1:
                lines.append(
                    "# The call that goes wrong." if last else "# An earlier call, which it depends on."
                )
            lines += self._steps({at: program[at] for at in kept if at < len(program)}, last)
        ranks = sorted({rank for placement in self.meshes for rank in members(placement)})
        needed = max(map(ranks_needed, self.meshes), default=0) if self.short else 0
        self.finding.script_ranks = needed or world.size
        is_on_all = all(len(members(mesh)) == world.size for mesh in self.meshes)
        failure = script_endings.Failure(
            self.source, self.finding, program[kept[-1]], self.follows, self.short, is_on_all
        )
        returned, ending = script_endings.ending(self.proven.evidence, failure)
        returned = returned if self.target.calls is None else f"as_torch({returned})"
        if lines and lines[-1].startswith(f"{returned} = ") and returned.isidentifier():
            returned = lines.pop().partition(" = ")[2] if lines[-1].count(" = ") == 1 else returned
        lines = [*([self.short.DISTRIBUTE] if self.distributes else []), *lines, f"return {returned}"]
        if self.custom:
            lines = [f"with {self.target.script.CONSTANTS}:", *_indented(lines)]
        if self.on_device:
            lines = [f"with torch.device({world.device!r}):", *_indented(lines)]
        elif not self.target.shards and world.device != "cpu":
            lines = [f"with torch.device({world.device!r} if sharded else 'cpu'):", *_indented(lines)]
        seeded = ", seed=0" if self.is_random else ""
        main = [f"def program(sharded{seeded}):", *_indented(lines), "", *self._start()]
        if self.follows:
            main.append("seen = {}")
        only_some = len(ranks) < world.size and self.target.shards
        main += [f"if dist.get_rank() in {ranks}:", *_indented(ending)] if only_some else ending
        text = "\n".join([*main, "dist.destroy_process_group()"])
        return script_frame.framed(text, self.finding, self.target, self.source)

    def _start(self) -> list[str]:
        lines = script_frame.process_group_lines()
        if not self.short:  # DTensor's meshes say so themselves
            lines.append(f"assert dist.get_world_size() >= {world.size}, 'run this on {world.size} ranks'")
        if self.finding.kind in ("hang", "desync"):
            lines.append(f"faulthandler.dump_traceback_later({_PATIENCE}, exit=True)")
        return lines + [
            f"{name} = {self.target.script.mesh_source(mesh.type, mesh.ranks)}"
            for mesh, name in self.meshes.items()
        ]

    def _layout(self, layout: Layout) -> str:
        mesh = self.meshes.setdefault(layout.placement, f"mesh{len(self.meshes) or ''}")
        source = self.target.script.sbp_source
        axes = []
        for sbp in layout.sbp:
            stripes = [sbp.stripes] if sbp.stripes > 1 else []
            axes.append(source(sbp.kind, sbp.dim, sbp.reduction, *stripes))
        return f"{mesh}, [{', '.join(axes)}]"

    def _steps(self, steps: dict[int, Step], ends_in_failure: bool) -> list[str]:
        last = steps[max(steps)] if steps else None
        backward = isinstance(last, Call) and last.gradients is not None
        written = {var for step in steps.values() if isinstance(step, Call) for var in step.changed}
        written |= {var for var in (last.reads if last else ()) if var.key == self.key}
        used = {var.key for step in steps.values() for var in step.reads} | {self.key}
        lines = []
        for at, step in steps.items():
            failing = ends_in_failure and step is last
            if isinstance(step, Place):
                lines += self._place(step, written)
            elif isinstance(step, Section):
                raise Unscriptable("it comes after a part of a model's run")
            elif step.draw and not (failing or step.draw.follows_seed) and ends_in_failure:
                if step.differentiable and backward:
                    why = f"the gradient passes through {step.op.name}, whose draws differ between the sides"
                    raise Unscriptable(why)
                lines += [line for drawn in step.draw.sample for line in self._place(drawn, written)]
            else:
                call = self._with_gradients(step, self._call(step, failing))
                if ends_in_failure and isinstance(self.key, Edge) and self.key.step == at:
                    call = self._with_hook(step, self.key.receiver, call)
                lines += call
                is_blamed = ends_in_failure and at == self.proven.blamed
                if is_blamed and isinstance(self.proven.evidence, OverwrittenGradient):
                    made = [*variables(step.result), *step.code.entries.values(), *step.changed]
                    lines.append(f"incoming = incoming_gradients({', '.join(var.key for var in made)})")
                is_about_values = not (failing and self.finding.kind in ("shape", "dtype"))
                if (
                    ends_in_failure
                    and is_about_values
                    and self.finding.kind in SILENT_KINDS
                    and not self.is_random
                ):
                    is_open = at in self.proven.open_results
                    following = script_rules.following(self.source, step, failing, backward, is_open)
                    self.follows |= bool(following)
                    lines += following
                gradients = step.all_gradients.items()
                lines += [
                    f"{gradient.key} = {leaf.key}.grad"
                    for leaf, gradient in gradients
                    if gradient.key in used
                ]
        return lines

    def _with_gradients(self, step: Call, call: list[str]) -> list[str]:
        """A drawn tensor that is written to is a copy of its leaf, so `.grad` has to pass between them."""
        given = step.code.given_gradients.items() if self.target.calls is None else ()
        replaced = step.code.replaced_gradients.keys() | step.code.left_gradients.keys()
        kept = [(var, gradient) for var, gradient in given if var not in replaced]
        return [
            *(f"{var.key}.grad = {gradient.key}" for var, gradient in given),
            *call,
            *(f"{leaf.key}.grad = {var.key}.grad" for var, leaf in step.code.replaced_gradients.items()),
            *(f"{each.key} = {var.key}.grad" for var, each in kept if each.key == self.key),
        ]

    def _with_hook(self, step: Call, receiver: Var, call: list[str]) -> list[str]:
        """The call with a hook that catches the gradient it hands back, for a fault that shows in no leaf."""
        if self.target.calls is not None or receiver not in step.reads:
            raise Unscriptable("the wrong gradient is lost on its way to the inputs")
        name = receiver.key
        after = [] if receiver in step.changed else [f"{name} = before"]
        return [f"before, {name} = {name}, hooked({name}, handed := [])", *call, *after]

    def _place(self, step: Place, written: set[Var]) -> list[str]:
        order = "" if step.value.is_contiguous() or step.value.ndim < 2 else ".mT.contiguous().mT"

        def laid_out(tensor: torch.Tensor) -> str:
            return tensor_source(tensor) + order

        value = laid_out(step.value)
        if step.value.is_conj():
            value += ".conj_physical().conj()"
        if self.on_device:
            value += f".to({world.device!r})"
        terms = f"[{', '.join(map(tensor_source, step.terms))}]" if step.layout.pending else ""
        if step.layout.pending and len(step.terms) != step.layout.count_along("partial"):
            raise Unscriptable("a random op gave a pending result, whose terms were not kept")
        layout = self._layout(step.layout)
        made = self.short and self.short.placed(step, value, layout, terms, laid_out)
        self.distributes |= bool(made) and made.startswith("distribute(")
        made = made or f"place(sharded, {value}, {layout}{terms and f', terms={terms}'})"
        if step.requires_grad:
            made = f"({made}).requires_grad_()" if " if sharded " in made else f"{made}.requires_grad_()"
        if step.hidden_leaf and step.var in written:
            return [f"{step.hidden_leaf.key} = {made}", f"{step.var.key} = writable({step.hidden_leaf.key})"]
        settings = [f"{step.var.key}.{name} = {setting}" for name, setting in step.settings.items()]
        return [" = ".join([*(var.key for var in step.writes), made]), *settings]

    def _call(self, step: Call, failing: bool) -> list[str]:
        key, before = self.key if failing and isinstance(self.key, str) else "", list[str]()
        if step.op.custom and (step.is_deep or script_arguments.leads_into_arguments(key)):
            before, step_by_name = script_arguments.by_name(self.source, step)
            call = self._expression(step_by_name)
        else:
            call = self._expression(step)
        call = f"read_iterators({call})" if script_arguments.returns_iterators(step) else call
        named = [(path, leaf) for path, leaf in leaves(step.result) if isinstance(leaf, Var)]
        named += step.code.entries.items()
        named = [
            (path, var) for path, var in named if not failing or var.key == self.key or var in step.undefined
        ]
        if isinstance(step.result, Var) and not step.code.entries:
            # The target may return another tensor than the argument that it should have written to.
            is_about_argument = step.result.key == key and step.result in step.reads
            lines = [call if is_about_argument else f"{step.result.key} = {call}"]
        elif named or (failing and (step.result is not None or step.op.custom)):
            first = f"{step.result.key} = result" if isinstance(step.result, Var) else "result"
            lines = [
                f"{first} = {call}",
                *(f"{var.key} = {script_arguments.reach(at)}" for at, var in named if at),
            ]
        else:
            lines = [call]
        lines = [*before, *lines]
        if step.draw is not None:
            seed = "seed" if failing and self.is_random else step.draw.seed
            theirs = [self.target.script.SEED.format(seed)] if step.counterpart else []
            lines = [f"torch.manual_seed({seed})", *theirs, *lines]
        if step.modes.autocast:
            lines = [f"with torch.autocast({world.device!r}, {step.modes.autocast}):", *_indented(lines)]
        mode = "inference_mode" if step.modes.inference else "no_grad"
        own = f", {self.target.script.NO_GRAD}" if step.counterpart else ""
        return lines if step.modes.grad else [f"with torch.{mode}(){own}:", *_indented(lines)]

    def _expression(self, step: Call) -> str:
        if isinstance(step.counterpart, Counterpart):
            theirs = step.counterpart.source(step.args, step.kwargs, self.source.value)
            return f"({theirs}) if sharded else {self.source.call(step.op.reference, step.args, step.kwargs)}"
        source, op, args = self.source, step.op, step.args
        reference, target = (
            side.function if isinstance(side, WithModules) else side for side in (op.reference, op.target)
        )
        self.custom |= op.custom
        if compiled := script_graph.compiled_call(source, step, self._expression):
            return compiled
        if isinstance(reference, Redistribution):
            tensor, layout = source.value(args[0]), self._layout(reference.layout)
            return (
                self.short.moved(tensor, layout)
                if self.short
                else f"redistribute(sharded, {tensor}, {layout})"
            )
        if reference is call_first:
            return f"{source.value(args[0])}({source.arguments(args[1:], step.kwargs)})"
        if reference is setattr and args[1].isidentifier():
            return f"{source.value(args[0])}.{args[1]} = {source.value(args[2])}"
        if reference is operator.setitem:
            return f"{source.call(operator.getitem, args[:2], {})} = {source.value(args[2])}"
        if op.custom and target is not reference:
            either = f"({source.value(target)} if sharded else {source.value(reference)})"
            return f"{either}({source.arguments(args, step.kwargs)})"
        # A generator belongs to one device, and None stands for the default one of each side.
        given = device_arguments.replaced(
            step, (args, step.kwargs), lambda sizes: Name(f"{sizes.key}.cpu()"), lambda _: None
        )
        call = source.call(reference, *given)
        evidence = self.proven.evidence
        if reference is torch.autograd.backward and isinstance(evidence, WrongTensor) and evidence.lost_graph:
            return f"{call} if {variables(args)[0].key}.requires_grad else None"
        return call


def _casts(step: Step) -> bool:
    if not isinstance(step, Call):
        return False
    inner = step.op.reference.steps if isinstance(step.op.reference, Graph) else ()
    return any(call.modes.autocast for call in (step, *inner))


def _indented(lines: list[str]) -> list[str]:
    return [textwrap.indent(line, "    ") for line in lines]
