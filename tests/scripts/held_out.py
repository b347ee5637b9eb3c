"""Faults that were written without reading or running the checker, for a fair rate in their first run.

Each has one precision, and the three were dealt in turn down this file.
"""

from pathlib import Path

from scripts.rows import SOUND, Expected, Row, Script

ROWS: list[Row] = []

FLOAT32, AUTOCAST, BFLOAT16 = ("float32",), ("autocast",), ("bfloat16",)
RESUMED = {"stop_after": 4, "reference": SOUND, "reference_ranks": 2}
WRONG_OUTPUT, WRONG_GRADIENT, WRONG_UPDATE = Expected("value"), Expected("gradient"), Expected("optimizer")
WRONG_LOSS, UNREDUCED = Expected("gradient value"), Expected("replica gradient")
# Labels and inputs may be seen as samples, or only through what is computed from them.
WRONG_LABELS, WRONG_INPUT = Expected("data gradient value"), Expected("data value")
# The model's gradients are right, but not the copy that the optimizer gets, and so neither is the update.
WRONG_STEP = Expected("gradient optimizer")
# The average goes wrong between the first two calls of the optimizer.
WRONG_AVERAGE = Expected("value", range(1, 3))


def script(name, **options):
    return Script(ROWS, Path(__file__).with_name(f"{name}.py"), is_held_out=True, **options)


weighted = script("weighted_classes")
weighted.sound()
weighted.fault("class_weights_of_own_rows", WRONG_LOSS, precisions=FLOAT32)
weighted.fault("total_of_first_rank", WRONG_LOSS, precisions=AUTOCAST)
weighted.fault("total_reduced_each_micro_batch", WRONG_LOSS, precisions=BFLOAT16)
weighted.fault("total_averaged", WRONG_LOSS, precisions=FLOAT32)
weighted.fault("penalty_times_ranks", WRONG_LOSS, precisions=AUTOCAST)
weighted.fault("penalty_each_micro_batch", WRONG_LOSS, ranks=1, reference="ACCUM=1", precisions=BFLOAT16)
weighted.fault("averaged_in_place_for_the_log", Expected("gradient value", factor=0.5), precisions=FLOAT32)
weighted.fault("divided_by_rows", WRONG_LOSS, reference=SOUND, precisions=AUTOCAST)
weighted.fault("total_not_reset", Expected("gradient value", 2), reference=SOUND, precisions=BFLOAT16)

buckets = script("buckets")
buckets.sound()
buckets.fault("last_bucket_not_sent", UNREDUCED, precisions=FLOAT32)
buckets.fault("summed_each_micro_batch", WRONG_GRADIENT, precisions=AUTOCAST)
buckets.fault(
    "tied_weight_listed_twice", Expected("gradient", ops="embed head", factor=2), precisions=BFLOAT16
)
buckets.fault("order_differs_by_rank", UNREDUCED, precisions=FLOAT32)
buckets.fault("bucket_not_cleared", Expected("gradient", 2), precisions=AUTOCAST)
buckets.fault("offset_by_rows", WRONG_GRADIENT, precisions=BFLOAT16)
buckets.fault("divided_by_devices_per_node", Expected("gradient value", factor=0.25), precisions=FLOAT32)
buckets.fault("thawed_weight_in_no_bucket", Expected("replica gradient", 3, "positions"), precisions=AUTOCAST)

flat = script("flat_shards")
flat.sound()
flat.fault("gradient_padded_in_front", WRONG_STEP, precisions=BFLOAT16)
flat.fault("remainder_dropped", WRONG_STEP, precisions=FLOAT32)
flat.fault("sliced_before_the_sum", WRONG_STEP, precisions=AUTOCAST)
flat.fault("norms_added", WRONG_STEP, precisions=BFLOAT16)
flat.fault("squares_averaged", WRONG_STEP, precisions=FLOAT32)
flat.fault("decay_mask_not_offset", WRONG_STEP, precisions=AUTOCAST)
flat.fault(
    "gathered_before_the_step", Expected("optimizer value", range(1, 3)), reference=SOUND, precisions=BFLOAT16
)
flat.fault("only_the_model_zeroed", Expected("gradient optimizer", 2), reference=SOUND, precisions=FLOAT32)

vocabulary = script("split_vocabulary")
vocabulary.sound()
vocabulary.fault("foreign_words_not_masked", WRONG_OUTPUT, precisions=AUTOCAST)
# A batch may lack the word that the next fault acts on.
vocabulary.fault("first_word_of_shard_lost", Expected("value", range(1, 3)), precisions=BFLOAT16)
vocabulary.fault("slopes_of_own_heads", WRONG_OUTPUT, precisions=FLOAT32)
vocabulary.fault("query_norm_over_own_heads", WRONG_OUTPUT, precisions=AUTOCAST)
vocabulary.fault("query_norm_summed_forward_only", WRONG_GRADIENT, precisions=BFLOAT16)
vocabulary.fault("shared_head_gradient_not_summed", UNREDUCED, precisions=FLOAT32)
vocabulary.fault("heads_averaged", WRONG_OUTPUT, precisions=AUTOCAST)
vocabulary.fault("residual_before_the_sum", WRONG_OUTPUT, precisions=BFLOAT16)
vocabulary.fault("largest_logit_of_own_words", WRONG_LOSS, precisions=FLOAT32)
vocabulary.fault("partition_over_own_words", Expected("gradient value replica"), precisions=AUTOCAST)

context = script("context_parallel")
context.sound()
context.fault("shifted_after_the_split", WRONG_LABELS, precisions=BFLOAT16)
context.fault("mask_not_offset", WRONG_OUTPUT, precisions=FLOAT32)
context.fault("gathered_keys_at_own_positions", WRONG_OUTPUT, precisions=AUTOCAST)
context.fault("key_gradients_not_returned", WRONG_GRADIENT, precisions=BFLOAT16)
context.fault("halo_of_zeros", WRONG_OUTPUT, precisions=FLOAT32)
context.fault("labels_of_first_part", WRONG_LABELS, precisions=AUTOCAST)
context.fault("halo_detached", WRONG_GRADIENT, precisions=BFLOAT16)
context.fault("halo_wraps_around", WRONG_OUTPUT, reference=SOUND, precisions=FLOAT32)
context.fault("parts_averaged_like_replicas", Expected("gradient", factor=0.5), precisions=AUTOCAST)

experts = script("gathered_experts")
experts.sound()
experts.fault("gates_not_offset", WRONG_OUTPUT, precisions=BFLOAT16)
experts.fault("first_ranks_rows_returned", WRONG_OUTPUT, precisions=FLOAT32)
experts.fault("shared_expert_in_each_term", WRONG_OUTPUT, precisions=AUTOCAST)
experts.fault("capacity_of_own_rows", WRONG_OUTPUT, precisions=BFLOAT16)
experts.fault("gate_gradients_not_returned", WRONG_GRADIENT, precisions=FLOAT32)
experts.fault("different_experts_summed", WRONG_GRADIENT, precisions=AUTOCAST)
experts.fault("balanced_by_own_load", Expected("replica value", range(1, 3)), precisions=BFLOAT16)
experts.fault("bias_in_the_gates", Expected("value", 2), reference=SOUND, precisions=FLOAT32)
experts.fault("norm_of_own_experts", UNREDUCED, precisions=AUTOCAST)

stages = script("sent_stages")
stages.sound()
stages.fault("depth_counted_in_the_stage", WRONG_OUTPUT, precisions=BFLOAT16)
stages.fault("final_norm_on_each_stage", WRONG_OUTPUT, precisions=FLOAT32)
stages.fault("labels_one_micro_batch_ahead", WRONG_LABELS, precisions=AUTOCAST)
stages.fault("receive_buffer_reused", WRONG_GRADIENT, precisions=BFLOAT16)
stages.fault("gradients_in_reverse_order", WRONG_GRADIENT, precisions=FLOAT32)
stages.fault("last_backward_skipped", WRONG_GRADIENT, precisions=AUTOCAST)
stages.fault("early_penalty_dropped", WRONG_LOSS, precisions=BFLOAT16)
stages.fault("early_penalty_not_divided", WRONG_LOSS, precisions=FLOAT32)
stages.fault("clipped_by_stage", WRONG_GRADIENT, precisions=AUTOCAST)

adapters = script("sharded_adapters")
adapters.sound()
adapters.fault("shards_averaged_like_replicas", WRONG_GRADIENT, precisions=BFLOAT16)
adapters.fault("whole_norm_reduced_again", Expected("gradient", factor=0.707), precisions=FLOAT32)
adapters.fault("mean_undone_though_summed", Expected("gradient value", factor=2), precisions=AUTOCAST)
adapters.fault("old_words_by_local_row", WRONG_GRADIENT, precisions=BFLOAT16)
# A batch may lack the word that the next fault acts on.
adapters.fault("padding_row_of_each_shard", Expected("gradient", range(1, 4)), precisions=FLOAT32)
adapters.fault("alpha_not_divided", WRONG_GRADIENT, reference=SOUND, precisions=AUTOCAST)
adapters.fault("adapter_input_detached", Expected("gradient", 2), reference=SOUND, precisions=BFLOAT16)

packed = script("packed_documents")
packed.sound()
packed.fault("attends_across_documents", WRONG_OUTPUT, reference=SOUND, precisions=FLOAT32)
packed.fault("positions_run_on", WRONG_INPUT, reference=SOUND, precisions=AUTOCAST)
packed.fault("next_document_predicted", WRONG_LABELS, reference=SOUND, precisions=BFLOAT16)
packed.fault("mask_added_as_numbers", WRONG_OUTPUT, ranks=1, reference=SOUND, precisions=FLOAT32)
packed.fault("mask_of_first_row", WRONG_OUTPUT, reference=SOUND, precisions=AUTOCAST)
packed.fault("mask_kept_from_first_batch", Expected("value", 2), reference=SOUND, precisions=BFLOAT16)
packed.fault("boundaries_one_late", WRONG_OUTPUT, ranks=1, reference=SOUND, precisions=FLOAT32)
packed.fault("boundaries_not_sharded", WRONG_INPUT, precisions=AUTOCAST)

table = script("table_rows")
table.sound()
table.fault("cursor_moved_by_own_rows", Expected("data", 2), precisions=BFLOAT16)
table.fault("cursor_moved_for_each_rank", Expected("data", 2), precisions=FLOAT32)
table.fault("end_taken_as_inclusive", Expected("data"), precisions=AUTOCAST)
table.fault("labels_strided", WRONG_LABELS, precisions=BFLOAT16)
table.fault("centred_by_own_rows", WRONG_INPUT, precisions=FLOAT32)
table.fault("classes_numbered_by_each_rank", WRONG_LABELS, precisions=AUTOCAST)
table.fault("labels_shuffled_by_rank", WRONG_LABELS, precisions=BFLOAT16)
table.fault("labels_in_first_order", Expected("data gradient value", 5), reference=SOUND, precisions=FLOAT32)
table.fault("scaled_again_each_epoch", Expected("data value", 5), reference=SOUND, precisions=AUTOCAST)

rates = script("layer_rates")
rates.sound()
rates.fault("own_samples_counted", WRONG_UPDATE, precisions=BFLOAT16)
rates.fault("decay_scaled_by_own_batch", WRONG_UPDATE, precisions=FLOAT32)
rates.fault("limit_times_ranks", WRONG_GRADIENT, precisions=AUTOCAST)
rates.fault("layer_decay_reversed", WRONG_UPDATE, reference=SOUND, precisions=BFLOAT16)
rates.fault("warmup_compounds", Expected("optimizer", 2), reference=SOUND, precisions=FLOAT32)
rates.fault("nesterov_dropped", WRONG_UPDATE, ranks=1, reference=SOUND, precisions=AUTOCAST)
rates.fault("momentum_cleared_each_epoch", Expected("optimizer", 4), reference=SOUND, precisions=BFLOAT16)
rates.fault("clipped_after_the_step", WRONG_GRADIENT, reference=SOUND, precisions=FLOAT32)
rates.fault("clipped_from_a_spent_iterator", Expected("gradient", 2), reference=SOUND, precisions=AUTOCAST)

moments = script("running_moments")
moments.sound()
moments.fault("mean_of_own_rows", Expected("replica value"), precisions=BFLOAT16)
moments.fault("variances_averaged", WRONG_OUTPUT, precisions=FLOAT32)
moments.fault("sums_over_own_count", WRONG_OUTPUT, precisions=AUTOCAST)
moments.fault("observes_in_evaluation", WRONG_AVERAGE, reference=SOUND, precisions=BFLOAT16)
moments.fault("decay_on_the_wrong_side", WRONG_AVERAGE, reference=SOUND, precisions=FLOAT32)
moments.fault("average_without_buffers", WRONG_AVERAGE, ranks=1, reference=SOUND, precisions=AUTOCAST)
moments.fault("averaged_before_the_step", WRONG_AVERAGE, reference=SOUND, precisions=BFLOAT16)

restart = script("restart", arguments="--out {tmp}")
restart.sound()
restart.sound(watch=False, **RESUMED)
restart.fault("head_reset_after_loading", Expected("value", 5), precisions=FLOAT32, **RESUMED)
restart.fault("weights_saved_in_float16", Expected("value", 5), precisions=AUTOCAST, **RESUMED)
restart.fault("moments_in_another_order", Expected("optimizer", 5), precisions=BFLOAT16, **RESUMED)
restart.fault("largest_moments_lost", Expected("optimizer", 5), precisions=FLOAT32, **RESUMED)
restart.fault("clipping_limit_lost", Expected("gradient", 5), precisions=AUTOCAST, **RESUMED)
restart.fault("second_source_from_the_start", Expected("data", 5), precisions=BFLOAT16, **RESUMED)
restart.fault("corruption_seeded_again", Expected("data random", 5), precisions=FLOAT32, **RESUMED)
restart.fault("frozen_again", Expected("gradient optimizer", 5), precisions=AUTOCAST, **RESUMED)
restart.fault("horizon_of_the_remaining_steps", Expected("optimizer", 5), precisions=BFLOAT16, **RESUMED)
