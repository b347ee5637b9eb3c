"""Faults in what a script computes, most of which show only against the sound script.

Each has one precision. The three were dealt in turn down this file, except in the scripts that have only one.
"""

from pathlib import Path

from scripts.rows import SOUND, Expected, Row, Script

ROWS: list[Row] = []

FLOAT32, AUTOCAST, BFLOAT16 = ("float32",), ("autocast",), ("bfloat16",)
WRONG_LOSS = Expected("gradient value")
# Labels may be seen as samples, or only through the loss.
WRONG_LABELS = Expected("data gradient value")
WRONG_OUTPUT, WRONG_GRADIENT, WRONG_UPDATE = Expected("value"), Expected("gradient"), Expected("optimizer")


def script(name, **options):
    return Script(ROWS, Path(__file__).with_name(f"{name}.py"), **options)


finetune = script("finetune", reference=SOUND)
finetune.sound(reference=None)
finetune.fault("labels_not_shifted", WRONG_LABELS, precisions=FLOAT32)
finetune.fault("end_masked_as_padding", WRONG_LABELS, precisions=AUTOCAST)
finetune.fault("counted_before_shift", WRONG_LOSS, precisions=BFLOAT16)
finetune.fault("prompt_one_too_long", WRONG_LABELS, ranks=1, precisions=FLOAT32)
finetune.fault("largest_count", WRONG_LOSS, reference=None, precisions=AUTOCAST)
finetune.fault("padding_penalised", WRONG_LOSS, precisions=BFLOAT16)
finetune.fault("count_of_first_step", Expected("gradient value", range(2, 5)), precisions=FLOAT32)
finetune.fault("smoothing_dropped", WRONG_LOSS, ranks=1, precisions=AUTOCAST)
finetune.fault("softmax_twice", WRONG_LOSS, ranks=1, precisions=BFLOAT16)

rotary = script("rotary_decoder", reference=SOUND)
rotary.sound(reference=None)
rotary.fault("unbiased_variance", Expected("value", ops="attention_norm"), precisions=FLOAT32)
rotary.fault("other_rotary_base", WRONG_OUTPUT, ranks=1, precisions=AUTOCAST)
rotary.fault("interleaved_pairs", Expected("value", ops="attention"), precisions=BFLOAT16)
rotary.fault("heads_tiled", Expected("value", ops="attention"), ranks=1, precisions=FLOAT32)
rotary.fault("sees_next_token", Expected("value", ops="attention"), precisions=AUTOCAST)
rotary.fault("window_one_too_wide", Expected("value", ops="attention"), precisions=BFLOAT16)
rotary.fault("other_activation", Expected("value", ops="mlp"), ranks=1, precisions=FLOAT32)
rotary.fault("residual_after_norm", WRONG_OUTPUT, precisions=AUTOCAST)
rotary.fault("tied_head_detached", Expected("gradient", ops="embed"), precisions=BFLOAT16)

backward = script("own_backward", reference=SOUND)
backward.sound(reference=None)
backward.fault("repeated_tokens_overwrite", WRONG_GRADIENT, precisions=FLOAT32)
backward.fault("output_saved_for_input", WRONG_GRADIENT, ranks=1, precisions=AUTOCAST)
backward.fault("slope_of_quick_gelu", WRONG_GRADIENT, ranks=1, precisions=BFLOAT16)
backward.fault("scale_held_constant", WRONG_GRADIENT, precisions=FLOAT32)
backward.fault("last_tile_dropped", WRONG_GRADIENT, precisions=AUTOCAST)
backward.fault("cap_not_differentiated", WRONG_GRADIENT, precisions=BFLOAT16)
backward.fault("incoming_gradient_ignored", Expected("gradient", factor=2), ranks=1, precisions=FLOAT32)

contrastive = script("contrastive")
contrastive.sound()
contrastive.fault("other_ranks_terms_dropped", WRONG_GRADIENT, precisions=AUTOCAST)
contrastive.fault("own_negatives_only", WRONG_LOSS, precisions=BFLOAT16)
contrastive.fault("labels_not_offset", WRONG_LABELS, precisions=FLOAT32)
contrastive.fault("gathered_without_gradient", WRONG_GRADIENT, reference=SOUND, precisions=AUTOCAST)
contrastive.fault("normalised_over_the_batch", WRONG_OUTPUT, precisions=BFLOAT16)

optimizer = script("own_optimizer", reference=SOUND)
optimizer.sound(reference=None)
optimizer.fault("default_betas", WRONG_UPDATE, precisions=FLOAT32)
optimizer.fault("decay_in_the_gradient", WRONG_UPDATE, ranks=1, precisions=AUTOCAST)
optimizer.fault("corrected_one_step_ahead", WRONG_UPDATE, precisions=BFLOAT16)
optimizer.fault("epsilon_under_the_root", WRONG_UPDATE, ranks=1, precisions=FLOAT32)
optimizer.fault("warmup_not_taken_off", Expected("optimizer", 4), precisions=AUTOCAST)
optimizer.fault("biases_decayed", WRONG_UPDATE, precisions=BFLOAT16)
optimizer.fault("first_group_scheduled", WRONG_UPDATE, precisions=FLOAT32)

teacher = script("mean_teacher", arguments="--out {tmp}", ranks=1, reference=SOUND, stop_after=4, watch=False)
teacher.sound()
teacher.fault("buffer_not_saved", Expected("value", 5), precisions=AUTOCAST)
teacher.fault("last_batch_again", Expected("data", 5), precisions=BFLOAT16)
teacher.fault("student_from_teacher", Expected("value", 5), precisions=FLOAT32)
teacher.fault("teacher_from_student", Expected("value", 5), precisions=AUTOCAST)
teacher.fault("schedule_stepped_on_load", Expected("optimizer", 5), precisions=BFLOAT16)
teacher.fault("ramp_begun_again", Expected("gradient value", 5), precisions=FLOAT32)

batch_norm = script("batch_norm", reference=SOUND, reference_ranks=2)
batch_norm.fault("momentum_as_in_keras", Expected("value", range(1, 3)), precisions=AUTOCAST)
batch_norm.fault("channels_reversed", Expected("data"), precisions=BFLOAT16)
batch_norm.fault("evaluated_in_train_mode", Expected("value replica", range(2, 4)), precisions=FLOAT32)

gan = script("gan", reference=SOUND)
gan.fault("saturating_loss", Expected("gradient value", 2), precisions=AUTOCAST)
gan.fault("generator_not_zeroed", Expected("gradient", 4), precisions=BFLOAT16)

vae = script("vae", reference=SOUND)
vae.fault("deviation_detached", WRONG_GRADIENT, precisions=FLOAT32)
vae.fault("divergence_averaged_over_latents", WRONG_LOSS, precisions=AUTOCAST)

distill = script("distill", reference=SOUND)
distill.fault("frozen_bias_missed", Expected("gradient optimizer", ops="stem"), precisions=BFLOAT16)
distill.fault("average_shares_storage", Expected("value", range(1, 3)), ranks=1, precisions=FLOAT32)

by_hand = script("by_hand", reference=SOUND)
by_hand.fault("targets_of_first_rank", WRONG_LABELS, reference=None, precisions=AUTOCAST)
by_hand.fault("clipped_by_value", WRONG_GRADIENT, precisions=BFLOAT16)
by_hand.fault("clipped_tensor_by_tensor", WRONG_GRADIENT, precisions=FLOAT32)

fsdp2 = script("fsdp2", reference=SOUND)
fsdp2.fault("first_micro_batch_again", Expected("data"), precisions=AUTOCAST)
fsdp2.fault("only_blocks_clipped", WRONG_GRADIENT, precisions=BFLOAT16)

loader = script("loader", reference=SOUND, reference_ranks=2)  # an epoch has four steps
loader.fault("sorted_without_labels", WRONG_LABELS, precisions=FLOAT32)
loader.fault("truncated", Expected("data", range(1, 5)), precisions=AUTOCAST)
loader.fault("schedule_per_epoch", Expected("optimizer", 2), precisions=BFLOAT16)

stream = script("stream", reference=SOUND, reference_ranks=2)
stream.fault("sharded_twice", Expected("data"), precisions=FLOAT32)

zero = script("zero_redundancy", reference=SOUND)
zero.fault("decay_by_default", WRONG_UPDATE, precisions=AUTOCAST)
zero.fault("first_rate_skipped", WRONG_UPDATE, precisions=BFLOAT16)

resume = script("resume", arguments="--out {tmp}", reference=SOUND, reference_ranks=2, stop_after=4)
resume.fault("rate_from_the_settings", Expected("optimizer", 5), precisions=FLOAT32)
resume.fault("one_batch_skipped", Expected("data", 5), precisions=AUTOCAST)

scaler = script("scaler", reference=SOUND)
scaler.fault("unscaled_loss_backward", WRONG_GRADIENT, precisions=AUTOCAST)

master = script("master_weights", reference=SOUND)
master.fault("masters_copied_each_step", Expected("optimizer value", range(2, 4)), precisions=BFLOAT16)
master.fault("targets_broadcast", WRONG_LABELS, precisions=BFLOAT16)
