"""A sound run and a fault of each kind of script. `benchmarks/script_faults.py` runs the whole catalog."""

from dataclasses import replace

import pytest
import torch
from script_runs import autotest, first_finding, python
from scripts.catalog import ROWS

BY_NAME = {row.name: row for row in ROWS}
WATCHED = """
    by_hand,BUG=bias_left_out,CLIP=0  fsdp2,BUG=forward_before_optimizer
    pipeline,BUG=tied_gradients_not_summed ddp,BUG=schedule_on_first_rank  loader,BUG=sampler_seeded_by_rank
    seeded_by_rank,BUG=seed_is_step_plus_rank scaler  scaler,BUG=overflow_applied
    master_weights,BUG=head_not_copied_back  distill,EVALUATE=first  gan  zero_redundancy
    zero_redundancy,BUG=inner_optimizer_stepped  experts,PARALLEL=experts  own_shuffle,ORDER=fixed
    own_shuffle,BUG=one_seed  loose_weights,BUG=scale_not_reduced  reducing_optimizer,BUG=not_gathered
    loose_weights,BUG=layer_in_a_list  prefetch,BUG=one_seed  odd_batches,FORM=prompts
    odd_batches,BUG=epoch_not_set  stream,BUG=workers_repeat,WORKERS=2,PER_DEVICE=4
    mixup,BUG=teacher_before_broadcast  mixup,BUG=never_unfrozen
"""
COMPARED = """
    by_hand,BUG=not_divided  fsdp1  sliced_parallel  sliced_parallel,BUG=bias_in_each_term
    trial_run  pipeline,STEPS=11  loader  vae  seeded_by_rank,BUG=divided_by_ranks  ddp,BUG=schedule_per_rank
    recompute,BUG=masks_drawn_again,ranks=1  resume,SAVE_EVERY=3,against(2),resumed(2)
    resume,BUG=moments_lost,resumed(2)  resume,BUG=epoch_begun_again,resumed(2)  inference,BUG=not_summed
    reducing_optimizer  reducing_optimizer,BUG=not_reduced  loose_weights,BUG=not_divided,MODULE=0
    table_rows,BUG=centred_by_own_rows  sent_stages
    resume,BUG=average_lost,AVERAGE=1,resumed(2)  other_methods,METHOD=look_ahead
    other_methods,BUG=own_keys_twice,METHOD=queue  odd_batches,FORM=padded
    odd_batches,BUG=labels_rolled,FORM=bags  prefetch  dtensor_parallel,VOCABULARY=1,SEQUENCE=1
    odd_batches,FORM=masked  split_sequence  mixup  evaluation,BUG=tail_dropped
"""


def check(folder, command, row, precision):
    run = autotest(folder, *row.command_line(command, python(*row.imports), precision))
    if row.expected:
        finding = first_finding(run)
        assert not row.expected.mistakes(finding, command), run.output
        return finding
    assert (run.status, run.entry["outcome"], run.entry["findings"]) == (0, "passed", []), run.output
    assert run.entry["run"]["steps"] > 1 and run.entry["run"]["layout"]
    return None


@pytest.mark.parametrize("name", WATCHED.split())
def test_watch(tmp_path, name):
    check(tmp_path, "watch", BY_NAME[name], BY_NAME[name].precisions[0])


@pytest.mark.parametrize("name", COMPARED.split())
def test_compare(tmp_path, name):
    check(tmp_path, "compare", BY_NAME[name], BY_NAME[name].precisions[0])


def test_autocast_is_seen_where_no_module_runs(tmp_path):
    check(tmp_path, "compare", BY_NAME["loose_weights,MODULE=0"], "autocast")
    check(tmp_path, "compare", BY_NAME["other_methods,BUG=times_ranks,METHOD=functional"], "autocast")


def test_a_mean_of_means_is_told_from_the_rounding_of_bfloat16(tmp_path):
    check(tmp_path, "compare", BY_NAME["ddp"], "bfloat16")
    finding = check(tmp_path, "compare", BY_NAME["ddp,BUG=mean_of_rank_means"], "bfloat16")
    assert "mean of means" in finding["message"]


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="the bug is known for torch 2.13")
def test_an_odd_length_under_sequence_parallelism_is_found_at_its_line(tmp_path):
    """torchtitan#1306. The ranks disagree about the length, so gloo aborts in a thread of its own."""
    row = replace(BY_NAME["dtensor_parallel,SEQUENCE=1"], settings="SEQUENCE=1 LENGTH=11")
    finding = first_finding(autotest(tmp_path, *row.command_line("compare", python())))
    assert (finding["kind"], finding["step"]) == ("crash", 1)
    assert "nets.py" in finding["message"] and "Extension modules" not in finding["message"]
