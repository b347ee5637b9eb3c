"""The sound runs and faults of the scripts in this folder, with what `watch` and `compare` must say.

The scripts know nothing of autotest. `BUG=name` switches a fault on, `PRECISION` is float32, autocast or
bfloat16, and `SEED` changes weights and data. What is expected follows from the fault, and is never copied
from a report. `method_faults.py` and `held_out.py` add their rows, and `benchmarks/script_faults.py` runs the
table.
"""

from pathlib import Path

from forking import TRANSFORMERS
from scripts import held_out, method_faults
from scripts.rows import SOUND, Expected, Row, Script

ROWS: list[Row] = []

# Each rank keeps a gradient of its own, so it is both wrong and unlike its replicas.
UNREDUCED = "replica gradient"
# The loss is wrong along with its gradient.
WRONG_LOSS = "gradient value"
FLOAT32_WEIGHTS = ("float32", "autocast")
RESUMED = {"stop_after": 4, "reference": SOUND, "reference_ranks": 2, "watch": False}


def script(name, **options):
    return Script(ROWS, Path(__file__).with_name(f"{name}.py"), **options)


ddp = script("ddp")
ddp.sound()
ddp.sound(ranks=4)
ddp.sound("OPTIMIZER=sgd ACCUM=1")
ddp.sound("OPTIMIZER=fused")
ddp.sound("ACCUM=4", ranks=1, reference="ACCUM=1")
ddp.fault("bypassed_wrapper", Expected(UNREDUCED), watch=True, source="trl#7245")
ddp.fault("never_synced", Expected(UNREDUCED), watch=True)
ddp.fault("synced_too_early", Expected(UNREDUCED), watch=True)
ddp.fault("reset_after_wrapping", Expected("replica", ops="head"), watch=True)
ddp.fault("same_rows", Expected("data"), watch=True)
ddp.fault("overlapping_rows", Expected("data"))
ddp.fault("mean_of_rank_means", Expected(WRONG_LOSS), source="transformers#37474")
ddp.fault("mean_of_micro_batch_means", Expected(WRONG_LOSS), "ACCUM=4", ranks=1, reference="ACCUM=1")
ddp.fault("mean_not_undone", Expected(WRONG_LOSS, factor=0.5))
ddp.fault("mean_not_undone", Expected(WRONG_LOSS, factor=0.25), ranks=4)
ddp.fault("divided_by_accum", Expected(WRONG_LOSS, factor=0.25), "ACCUM=4", reference="ACCUM=1")
ddp.fault("scale", Expected(WRONG_LOSS, factor=1.25), reference=SOUND)
ddp.fault("zeroed_each_micro_batch", Expected("gradient data"), ranks=1, reference="ACCUM=1")
ddp.fault("zeroed_on_first_rank", Expected("gradient", 2))
ddp.fault("infinite_loss", Expected(WRONG_LOSS, 3), watch=True, reference=SOUND)
ddp.fault("head_left_out", Expected("optimizer", ops="head"), watch=True)
ddp.fault("rate_times_ranks", Expected("optimizer"))
ddp.fault("schedule_on_first_rank", Expected("optimizer", 2), watch=True)
ddp.fault("schedule_per_rank", Expected("optimizer", 2), source="transformers#24088")

by_hand = script("by_hand")
by_hand.sound()
by_hand.sound("BUCKET=1", ranks=4)
by_hand.sound("CLIP=0")
by_hand.fault("weights_not_broadcast", Expected("replica"), watch=True)
by_hand.fault("buffer_not_broadcast", Expected("replica", ops="projection"), watch=True)
by_hand.fault("result_dropped", Expected(UNREDUCED), watch=True)
by_hand.fault("summed_on_first_rank", Expected(UNREDUCED), watch=True)
by_hand.fault("bias_left_out", Expected(UNREDUCED, ops="head.bias"), "CLIP=0", watch=True)
by_hand.fault("one_step_not_reduced", Expected(UNREDUCED, 3), watch=True)
by_hand.fault("not_divided", Expected("gradient", factor=2))  # clipping hides it from the optimizer
by_hand.fault("not_divided", Expected("gradient", factor=4), "CLIP=0 BUCKET=1", ranks=4)
by_hand.fault("divided_twice", Expected("gradient", factor=0.5), "CLIP=0")
by_hand.fault("clipped_first", Expected("gradient"))
by_hand.fault("sent_in_bfloat16", Expected("gradient"), reference=SOUND, precisions=("float32",))

fsdp1 = script("fsdp1")
fsdp1.sound()
fsdp1.sound("ORIG=1")
fsdp1.sound("ORIG=1 STRATEGY=SHARD_GRAD_OP", ranks=4)
fsdp1.fault("optimizer_before_wrapping", Expected("optimizer"), watch=True, source="accelerate#3256")
fsdp1.fault("ignored_head", Expected(UNREDUCED, ops="head"), watch=True)
fsdp1.fault("same_rows", Expected("data"), "ORIG=1", watch=True)
fsdp1.fault("divided_by_ranks", Expected(WRONG_LOSS, factor=0.5))
fsdp1.fault("clipped_by_shard", Expected("gradient"), "ORIG=1", source="AReaL#312")

fsdp2 = script("fsdp2")
fsdp2.sound()
fsdp2.sound("ACCUM=1", ranks=4)
fsdp2.sound("REPLICAS=2", ranks=4)
fsdp2.fault(
    "forward_before_optimizer",
    Expected("optimizer", ops="embed positions norm head"),
    watch=True,
    source="pytorch#149205",
    needs="torch==2.13.*",
)
fsdp2.fault("optimizer_before_sharding", Expected("optimizer"), watch=True)
fsdp2.fault("ignored_head", Expected(UNREDUCED, ops="head"), watch=True, precisions=("float32", "bfloat16"))
fsdp2.fault("one_block_summed", Expected("gradient", ops="blocks.0", factor=2))
fsdp2.fault("synced_too_early", Expected("gradient"), reference=SOUND)
fsdp2.fault("clipped_by_shard", Expected("gradient"))

dtensor = script("dtensor_parallel")
dtensor.sound()
dtensor.sound(ranks=4)
dtensor.sound("SEQUENCE=1")
dtensor.sound("DROPOUT=0.1")
dtensor.sound("TP=2", ranks=4)
dtensor.fault("seed_by_rank", Expected("replica", ops="embed positions"), watch=True, source="Automodel#3822")
dtensor.fault("rows_by_global_rank", Expected("data replica value"), watch=True)
dtensor.fault("dropout_by_rank", Expected("replica random value"), "DROPOUT=0.1", watch=True)
dtensor.fault("norm_outside_the_plan", Expected(UNREDUCED, ops="norm"), "SEQUENCE=1", watch=True)
dtensor.fault("divided_by_tp", Expected(WRONG_LOSS, factor=0.5))
dtensor.sound("VOCABULARY=1 SEQUENCE=1")
dtensor.sound("VOCABULARY=1 SEQUENCE=1", reference=SOUND, reference_ranks=2, watch=False)
dtensor.fault("embedding_damped", Expected("gradient", ops="embed", factor=0.9), "VOCABULARY=1")
dtensor.fault("norm_damped", Expected("gradient", ops="norm", factor=0.9), "SEQUENCE=1")
dtensor.fault(
    "norm_damped", Expected("gradient", ops="norm"), "SEQUENCE=1 TP=2", reference=SOUND, reference_ranks=2
)
dtensor.fault("same_rows", Expected("data"), "TP=2", ranks=4, watch=True)

sliced = script("sliced_parallel")
sliced.sound()
sliced.sound("SMOOTHING=0.2", ranks=4)
sliced.fault("bias_in_each_term", Expected("value", ops="blocks.0.attention"))
sliced.fault("scale_from_local_width", Expected("value", ops="blocks.0.attention"))
sliced.fault("fused_before_slicing", Expected("value", ops="blocks.0.attention"))
sliced.fault("input_gradient_not_summed", Expected(UNREDUCED), watch=True)
sliced.fault("output_gradient_summed", Expected("gradient", ops="blocks"))
sliced.fault(
    "norm_gradient_not_summed",
    Expected(UNREDUCED, ops="blocks.0.attention.query_norm blocks.1.attention.query_norm"),
    watch=True,
    source="Megatron-LM#1446",
)
sliced.fault("smoothed_over_own_words", Expected(WRONG_LOSS), "SMOOTHING=0.2", source="Megatron-LM#7452")
sliced.fault("clipped_by_shard", Expected(UNREDUCED), watch=True)
sliced.fault("replicas_counted_in_the_norm", Expected("gradient"))

pipeline = script("pipeline")
pipeline.sound()
pipeline.sound("SCHEDULE=GPipe ACCUM=2")
pipeline.sound(ranks=4)
pipeline.sound("STEPS=11", watch=False)  # so that `compare` has to end it
pipeline.fault("tied_gradients_not_summed", Expected(UNREDUCED, ops="embed head"), watch=True)
pipeline.fault("tied_gradients_averaged", Expected("gradient", ops="embed head", factor=0.5))
pipeline.fault("not_normalised", Expected("gradient", factor=4), source="torchtitan#2972")
pipeline.fault("accumulated_scaled_again", Expected("gradient"), "ACCUM=2", source="torchtitan#1733")
pipeline.fault("schedule_on_last_stage", Expected("optimizer", 2), watch=True)

zero = script("zero_redundancy")
zero.sound()
zero.sound(ranks=4)
zero.fault("inner_optimizer_stepped", Expected("replica optimizer", range(1, 3)), watch=True)
zero.fault("own_part_zeroed", Expected("gradient", 2))
zero.fault("inner_optimizer_scheduled", Expected("optimizer", 2), reference=SOUND)

loader = script("loader")  # on two ranks, an epoch has four steps
loader.sound()
loader.sound("WORKERS=2")
loader.sound("SHUFFLE=0")
loader.sound("WORKERS=1", ranks=4)
loader.fault("no_sampler", Expected("data"), watch=True)
loader.fault("no_set_epoch", Expected("data", range(5, 9)), watch=True)
loader.fault("no_set_epoch", Expected("data", range(5, 9)), "WORKERS=2", watch=True)
loader.fault("sampler_seeded_by_rank", Expected("data", range(1, 5)), watch=True)
loader.fault("padding_pooled", Expected("value"), reference=SOUND)
loader.fault("schedule_by_dataset", Expected("optimizer", 2), reference=SOUND, reference_ranks=2)

stream = script("stream")
stream.sound()
stream.sound("PER_DEVICE=4 WORKERS=2")
stream.sound(ranks=4)
stream.fault("not_sharded", Expected("data"), watch=True, source="pytorch-lightning#15734")
stream.fault("workers_repeat", Expected("data", 2), "WORKERS=2", reference="WORKERS=0", reference_ranks=2)
stream.fault("workers_repeat", Expected("data", 2), "WORKERS=2 PER_DEVICE=4", watch=True, compare=False)

seeded = script("seeded_by_rank")
seeded.sound()
seeded.sound("SOURCE=numpy ACCUM=2")
seeded.sound("LOSS=outside")
seeded.sound("SOURCE=numpy LOSS=outside", ranks=4)
seeded.fault("seeded_alike", Expected("data"), watch=True)
seeded.fault("numpy_seeded_alike", Expected("data"), "SOURCE=numpy", watch=True)
seeded.fault("seed_is_step_plus_rank", Expected("data", 2), watch=True)
seeded.fault("divided_by_ranks", Expected(WRONG_LOSS, factor=0.5))
seeded.fault("divided_by_ranks", Expected(WRONG_LOSS, factor=0.5), "SOURCE=numpy LOSS=outside")

shuffled = script("own_shuffle")  # an epoch has four steps
shuffled.sound()
shuffled.sound("ORDER=each_step")
shuffled.sound("ORDER=sampler")
shuffled.sound("ORDER=fixed")
shuffled.fault("one_seed", Expected("data", 5), watch=True)
shuffled.fault("one_seed", Expected("data", 5), "ORDER=each_step", watch=True)
shuffled.fault("one_seed", Expected("data", 5), "ORDER=sampler", watch=True)

loose = script("loose_weights")
loose.sound()
loose.sound("MODULE=0")
loose.fault("scale_not_reduced", Expected(UNREDUCED, ops="log_scale"), watch=True)
loose.fault("scale_not_reduced", Expected(UNREDUCED, ops="log_scale"), "MODULE=0", watch=True)
loose.fault("not_divided", Expected("gradient", ops="log_scale", factor=2))
loose.fault("not_divided", Expected("gradient", factor=2), "MODULE=0")
loose.fault("prompt_by_rank", Expected("replica", ops="prompt"), watch=True)
loose.fault("layer_in_a_list", Expected("optimizer replica", ops="extras.0"), watch=True)

odd = script("odd_batches")
for form in ("bags", "time_first", "padded", "masked", "prompts"):
    odd.sound(f"FORM={form}")
    odd.fault("labels_rolled", Expected(WRONG_LOSS), f"FORM={form}")
odd.fault("times_ranks", Expected(WRONG_LOSS, factor=2))
odd.fault("epoch_not_set", Expected("data", 3), watch=True)

sequence = script("split_sequence")
sequence.sound()
sequence.fault("positions_from_zero", Expected("value"))

mixup = script("mixup")
mixup.sound()
mixup.fault("weights_swapped", Expected("gradient"), reference=SOUND, reference_ranks=2)
mixup.fault("times_ranks", Expected(WRONG_LOSS, factor=2))
mixup.fault("teacher_before_broadcast", Expected("replica"), watch=True)
mixup.fault("never_unfrozen", Expected("optimizer", ops="head"), watch=True)

prefetch = script("prefetch")
prefetch.sound()
prefetch.sound("DROPOUT=0.1")
prefetch.fault("one_seed", Expected("data", 2), watch=True, compare=False)
prefetch.fault("clipped_each_turn", Expected("gradient"))

reducing = script("reducing_optimizer")
reducing.sound()
reducing.sound(ranks=4)
reducing.sound(reference=SOUND, reference_ranks=2)
reducing.sound("FLAT=1")
reducing.fault("not_reduced", Expected("optimizer value"))
reducing.fault("not_gathered", Expected("replica gradient optimizer"), watch=True)
reducing.fault("other_loss", Expected(WRONG_LOSS))
reducing.fault("not_reduced", Expected("optimizer value"), "FLAT=1")
reducing.fault("not_gathered", Expected("replica optimizer"), "FLAT=1", watch=True)

methods = script("other_methods")
methods.sound("METHOD=look_ahead")
methods.sound("METHOD=functional")
methods.sound("METHOD=queue")
methods.fault("times_ranks", Expected(WRONG_LOSS, factor=2), "METHOD=look_ahead")
methods.fault("times_ranks", Expected(WRONG_LOSS, factor=2), "METHOD=functional")
methods.fault("own_keys_twice", Expected("value replica", ops="queue"), "METHOD=queue")

gan = script("gan")
gan.sound()
gan.sound(ranks=4)
gan.fault("generator_unwrapped", Expected(UNREDUCED, 2), watch=True)
gan.fault("both_hold_the_critic", Expected("optimizer", range(1, 4)), watch=True)
gan.fault("same_noise", Expected("data"))
gan.fault("critic_zeroed_too_early", Expected("gradient", 3), reference=SOUND)

distill = script("distill")
distill.sound()
distill.sound("EVALUATE=first")
distill.sound("EVALUATE=first", ranks=4)
distill.fault("teacher_seeded_by_rank", Expected("replica value"))
distill.fault("averaged_on_first_rank", Expected("replica value", range(1, 3)), watch=True)
distill.fault("decay_per_rank", Expected("value", range(1, 3)))
distill.fault("validation_leaks", Expected("gradient data"), reference=SOUND)
distill.fault("thawed_without_optimizer", Expected("optimizer", 3, "stem"), ranks=1, watch=True)

experts = script("experts")
experts.sound()
experts.sound(ranks=4)
experts.sound("PARALLEL=experts")
experts.sound("PARALLEL=experts", ranks=4)
experts.fault("balanced_on_each_rank", Expected(WRONG_LOSS))
experts.fault("router_not_reduced", Expected(UNREDUCED, ops="router"), "PARALLEL=experts", watch=True)
experts.fault(
    "experts_not_divided", Expected("gradient", 1, "experts", 2), "PARALLEL=experts", source="pytorch#160285"
)

recompute = script("recompute")
recompute.sound()
recompute.sound("CHECKPOINT=reentrant")
recompute.sound("FROZEN=1", ranks=4)
recompute.sound(ranks=1, reference="CHECKPOINT=off")
recompute.fault("times_ranks", Expected(WRONG_LOSS, factor=2))
recompute.fault("masks_drawn_again", Expected("gradient", ops="blocks"), ranks=1, reference="CHECKPOINT=off")
recompute.fault("late_binding", Expected("gradient", ops="blocks.0"), ranks=1, reference="CHECKPOINT=off")
recompute.fault(
    "reentrant_after_frozen",
    Expected("optimizer gradient", None, "blocks"),
    "FROZEN=1",
    ranks=1,  # one run cannot tell a weight that is cut off from one that is unused
    reference="CHECKPOINT=off",
)

compiled = script("compiled")
compiled.sound()
compiled.sound("COMPILE=outside", reference="COMPILE=off")
compiled.fault("compiled_the_inner_model", Expected(UNREDUCED), "COMPILE=outside", watch=True)
compiled.fault("divided_by_ranks", Expected(WRONG_LOSS, factor=0.5))

compiled_step = script("compiled_step")
compiled_step.sound()
compiled_step.fault("one_step_not_reduced", Expected(UNREDUCED, 2), watch=True)

trial = script("trial_run")
trial.sound()
trial.fault("reset_after_wrapping", Expected("replica", ops="2."), watch=True)
trial.fault("divided_by_ranks", Expected(WRONG_LOSS, factor=0.5))

vae = script("vae")
vae.sound()
vae.sound(ranks=4)
vae.fault("only_encoder_wrapped", Expected(UNREDUCED, ops="decoder"), watch=True)
vae.fault("divergence_by_global_batch", Expected(WRONG_LOSS))
vae.fault("variance_for_deviation", Expected("value"), reference=SOUND)

scaler = script("scaler", precisions=("autocast",))
scaler.sound()
scaler.sound("CLIP=0", ranks=4)
scaler.sound("CLIP=0 FUSED=1")
scaler.fault("clipped_while_scaled", Expected("gradient"), reference=SOUND)
scaler.fault("overflow_applied", Expected("gradient value optimizer", 3), watch=True)

master = script("master_weights", precisions=("bfloat16",))
master.sound()
master.sound(ranks=4)
master.fault("copied_before_broadcast", Expected("replica optimizer", range(1, 3)), watch=True)
master.fault("head_not_copied_back", Expected("optimizer", None, "head.weight"), watch=True)
master.fault("not_divided", Expected("gradient", factor=2))
master.fault("only_masters_zeroed", Expected("gradient", 2), reference=SOUND)

batch_norm = script("batch_norm", reference=SOUND, reference_ranks=2)
batch_norm.sound()
batch_norm.sound("BROADCAST=0")
batch_norm.fault("left_in_eval_mode", Expected("value", 3))

resume = script("resume", arguments="--out {tmp}")
resume.sound()
resume.sound(**RESUMED)
resume.sound("DROPOUT=0.2", **RESUMED)
resume.sound("SAVE_EVERY=3", **RESUMED)  # the fourth step is taken twice
resume.sound(then_ranks=4, **RESUMED)
resume.sound("AVERAGE=1")
resume.sound("AVERAGE=1", **RESUMED)
resume.fault("average_lost", Expected("value", 5), "AVERAGE=1", **RESUMED)
resume.fault("moments_lost", Expected("optimizer", 5), **RESUMED)
resume.fault("step_count_lost", Expected("optimizer", 5), **RESUMED)
resume.fault("moments_saved_in_bfloat16", Expected("optimizer", 5), precisions=FLOAT32_WEIGHTS, **RESUMED)
resume.fault("schedule_lost", Expected("optimizer", 6), **RESUMED)  # the optimizer has the fifth step's rate
resume.fault("random_state_lost", Expected("random value", 5), "DROPOUT=0.2", **RESUMED)
resume.fault("epoch_begun_again", Expected("data", 5), **RESUMED)
resume.fault("epoch_begun_again", Expected("data", 5), then_ranks=4, **RESUMED)
resume.fault("order_of_first_epoch", Expected("data", 5), source="ms-swift#10050", **RESUMED)
resume.fault("prefix_in_the_keys", Expected("value", 5), **RESUMED)
resume.fault("loaded_on_first_rank", Expected("replica value", 5), **RESUMED)

checkpoint = script("distributed_checkpoint", arguments="--out {tmp}")
checkpoint.sound()
checkpoint.sound(**RESUMED)
checkpoint.sound(then_ranks=1, **RESUMED)
checkpoint.fault(
    "saved_before_training",
    Expected("optimizer", range(1, 3)),  # `get_state_dict` calls the optimizer, which may count as a step
    reference=SOUND,
    source="pytorch#164929",
    needs="torch==2.13.*",
)
checkpoint.fault(
    "frozen_when_saved",
    Expected("optimizer", range(5, 7), "head"),
    source="pytorch#192202",
    needs="torch==2.13.*",
    **RESUMED | {"reference": "BUG=frozen_when_saved"},
)

spawned = script("spawned", ranks=None, reference="PROCESSES=1")
spawned.sound()
spawned.fault("rank_from_environment", Expected("data"), watch=True)
spawned.fault("summed_loss", Expected(WRONG_LOSS, factor=0.5), reference="PROCESSES=1 BUG=summed_loss")

inference = script("inference", watch=False)
inference.sound()
inference.sound("SAMPLE=1", ranks=4)
inference.sound("PARALLEL=data")
inference.fault("not_summed", Expected("value replica", None, "blocks.1"))
inference.fault("other_epsilon", Expected("value", None, "norm"), "PARALLEL=data", reference=SOUND)
inference.fault(
    "sampled_by_rank", Expected("data replica value", None), "SAMPLE=1", source="transformers#36634"
)

evaluation = script("evaluation", watch=False)
evaluation.sound()
evaluation.fault("tail_dropped", Expected("data", None))
evaluation.fault("left_in_training", Expected("value", None, "1"))

trainer = script("hf_trainer", arguments="--out {tmp}", imports=TRANSFORMERS)
trainer.sound()
trainer.sound("PER_DEVICE=2 RECOMPUTE=1")
trainer.sound(ranks=4)
trainer.sound("ACCUM=4", ranks=1, reference="ACCUM=1")
trainer.sound(**RESUMED | {"stop_after": 2})
trainer.fault("tokens_counted_by_rank", Expected(WRONG_LOSS), source="transformers#37474")
trainer.fault("token_count_dropped", Expected(WRONG_LOSS), reference=SOUND)
trainer.fault("bypassed_wrapper", Expected(UNREDUCED), watch=True)
trainer.fault("data_not_skipped", Expected("data", 3), **RESUMED | {"stop_after": 2})
IN_TRAINER = {"source": "transformers#47688", "needs": "transformers==5.27.1"}
trainer.fault("", Expected(WRONG_LOSS, factor=2), "HEAD=classifier", **IN_TRAINER)
trainer.fault(
    "", Expected(WRONG_LOSS, factor=2), "HEAD=classifier", ranks=1, reference="ACCUM=1", **IN_TRAINER
)
trainer.fault("", Expected(WRONG_LOSS, factor=2), "HEAD=masked", **IN_TRAINER)
trainer.fault("", Expected(WRONG_LOSS, factor=2), "HEAD=seq2seq", **IN_TRAINER)

accelerate = script("accelerate_loop", imports=("accelerate",))
accelerate.sound()
accelerate.sound("PER_DEVICE=2")
accelerate.sound("ACCUM=1", ranks=4)
accelerate.fault("loader_not_prepared", Expected("data"), watch=True)
accelerate.fault("unwrapped_model", Expected(UNREDUCED), watch=True)
accelerate.fault("schedule_too_fast", Expected("optimizer", 2), source="transformers#24088")
accelerate.fault("divided_again", Expected(WRONG_LOSS, factor=0.5), reference="ACCUM=1")
accelerate.fault("clipped_each_micro_batch", Expected("gradient"), reference=SOUND)

ROWS += method_faults.ROWS + held_out.ROWS
