"""As `tests/scripts/catalog.py`, for the trainers that `launch/trainers` installs and runs."""

from pathlib import Path

from forking import TRANSFORMERS
from scripts.catalog import UNREDUCED, WRONG_LOSS
from scripts.rows import SOUND, Expected, Row, Script

ROWS: list[Row] = []


def script(name, **options):
    return Script(ROWS, Path(__file__).with_name(f"{name}.py"), **options)


trl = script(
    "trl_peft",
    arguments="{tmp}",
    imports=(*TRANSFORMERS, "trl.trainer.sft_trainer", "trl.trainer.dpo_trainer"),
)
trl.sound()
trl.sound("PER_DEVICE=2")
trl.sound("METHOD=dpo")
trl.fault("tokens_counted_by_rank", Expected(WRONG_LOSS))
trl.fault("bypassed_wrapper", Expected(UNREDUCED), "METHOD=dpo", watch=True, source="trl#7245")

lightning = script("lightning_module", imports=("lightning",))
lightning.sound()
lightning.sound("DEVICES=2", ranks=None, reference="DEVICES=1", precisions=("float32",))
lightning.fault("stream_not_sharded", Expected("data"), watch=True, source="pytorch-lightning#15734")
lightning.fault("no_sampler", Expected("data"), watch=True)
lightning.fault("head_left_out", Expected("optimizer", ops="head"), watch=True)
lightning.fault("summed_loss", Expected(WRONG_LOSS, factor=8), reference=SOUND, reference_ranks=2)

deepspeed = script("deepspeed_engine", imports=("deepspeed",), precisions=("float32", "bfloat16"))
for stage in range(4):
    deepspeed.sound(f"STAGE={stage}")
deepspeed.sound("STAGE=2 CLIP=0", ranks=4)
# In bfloat16, stage 0 has another optimizer and takes other steps.
deepspeed.sound("STAGE=3", reference="STAGE=0", precisions=("float32",))
deepspeed.fault("same_rows", Expected("data"), "STAGE=1", watch=True)
deepspeed.fault("head_left_out", Expected("optimizer replica", ops="3."), "STAGE=2", watch=True)
deepspeed.fault("rate_by_rank", Expected("optimizer"), "STAGE=3", watch=True)
for stage in (2, 3):
    deepspeed.fault("divided_again", Expected(WRONG_LOSS, factor=0.5), f"STAGE={stage}", reference="ACCUM=1")

# Its own modules must be imported after `titan_on_cpu`, so a warm python has only what they import.
titan = script("titan_llama", arguments="{tmp}", imports=("datasets",), precisions=("float32", "autocast"))
titan.sound()
titan.sound("TP=2")
titan.sound("TP=2", ranks=4, precisions=("float32",))
titan.fault("data_not_split", Expected("data"), watch=True)
titan.fault("divided_by_ranks", Expected("gradient", factor=0.5))
