"""Search real trainers for settings that train another model. `launch/audit` installs them and runs this."""

import argparse
import fnmatch
import json
import shlex
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
SPLITS = "--vary ranks=1,2 --vary ACCUM=1,2"
RECOMPUTE = "--vary RECOMPUTE=no,yes,reentrant"
PRECISIONS = "--both PRECISION=fp32,autocast,bf16"
HEADS = "causal,experts,image_text,masked,seq2seq,sequence,regression,token,span,choice,image,ctc"
AXES = "data_parallel_shard,data_parallel_replicate,tensor_parallel,pipeline_parallel,context_parallel"

# By name: the script and the options of its search.
SEARCHES = {
    "trainer-heads": ("trainers/with_transformers.py", f"{SPLITS} --both HEAD={HEADS}"),
    "trainer-causal": (
        "trainers/with_transformers.py",
        f"{SPLITS} {RECOMPUTE} {PRECISIONS} --both LABELS=even,ragged "
        "--both SMOOTHING=0,0.1 --both ROWS=24,12",
    ),
    "trainer-options": (
        "trainers/with_transformers.py",
        f"{RECOMPUTE} --vary SMOOTHING=0,1e-9 --both HEAD=causal,experts,image_text",
    ),
    "trl": (
        "trainers/with_trl.py",
        f"{SPLITS} --vary RECOMPUTE=no,yes --both METHOD=sft,dft,dpo,dpo_sft,kto,reward "
        "--both ADAPTER=none,lora --both LABELS=ragged",
    ),
    "accelerate": (
        "trainers/with_accelerate.py",
        f"{SPLITS} --both ROWS=24,12 --both ZERO_GRAD=last,first --both PRECISION=fp32,autocast",
    ),
    "lightning": (
        "trainers/with_lightning.py",
        f"{SPLITS} --vary RECOMPUTE=no,yes --both ROWS=24,12 --both DATASET=list,iterable {PRECISIONS}",
    ),
    "deepspeed": (
        "trainers/with_deepspeed.py",
        f"{SPLITS} {RECOMPUTE} --vary STAGE=0,1,2,3 --both NETWORK=plain,shared,branch --both CLIP=0,0.5 "
        "--vary REDUCE=default,prescaled,scattered,all_reduce,small_buckets --both PRECISION=fp32,bf16",
    ),
    "torchtitan": (
        "../tests/trainers/titan_llama.py",
        f"{SPLITS} --vary RECOMPUTE=no,selective,full --both PRECISION=float32,autocast --vary AXIS={AXES}",
    ),
}
# Runs that are killed after step 4, in their second epoch, and resumed: the script, its ranks and settings.
RESUMES = {
    "trainer": ("with_transformers.py", 2, "ACCUM=2 DROPOUT=0.1"),
    "trainer-masks": ("with_transformers.py", 1, "HEAD=masked MASKS=drawn"),
    "trainer-lengths": ("with_transformers.py", 1, "SAMPLER=group_by_length"),
    "trl-lora": ("with_trl.py", 1, "METHOD=dpo ADAPTER=lora"),
    "trl-synced": ("with_trl.py", 1, "METHOD=dpo_synced"),
    "accelerate": ("with_accelerate.py", 2, "ACCUM=2 SAMPLER=sequential DROPOUT=0.1"),
    "accelerate-shuffled": ("with_accelerate.py", 1, ""),
    "lightning-step": ("with_lightning.py", 1, "SAMPLER=sequential"),
    "lightning-epoch": ("with_lightning.py", 1, "SAVE=epoch"),
    "lightning-sequential": ("with_lightning.py", 2, "SAVE=epoch SAMPLER=sequential INTERVAL=epoch"),
    "deepspeed-2": ("with_deepspeed.py", 2, "STAGE=2 PRECISION=bf16"),
    "deepspeed-3": ("with_deepspeed.py", 2, "STAGE=3 ACCUM=2"),
}


def commands(python: str, seconds: str) -> dict[str, list[str]]:
    """The arguments of `autotest` for each part of the audit."""
    parts = {}
    for name, (script, options) in SEARCHES.items():
        run = [python, str(HERE / script), *(["{tmp}"] if name == "torchtitan" else [])]
        parts[name] = ["search", f"--time={seconds}", *options.split(), "--", *run]
    for name, (script, ranks, settings) in RESUMES.items():
        run = [*settings.split(), "STEPS=6", "CHECKPOINTS={tmp}", python, str(HERE / "trainers" / script)]
        both = [f"--ranks={ranks}", f"--reference-ranks={ranks}", f"--reference={shlex.join(run)}"]
        parts[f"resume-{name}"] = [
            "compare",
            *both,
            "--stop-after=4",
            f"--then={shlex.join(run)}",
            "--",
            *run,
        ]
    return parts


def show_causes(python: str) -> None:
    """A cause's script ends with a failed assertion as long as the trainer has that cause."""
    for script in sorted((HERE / "causes").glob("*.py")):
        ended = subprocess.run([python, script], capture_output=True, text=True, timeout=600)
        said = [line.partition("AssertionError: ")[2] for line in ended.stderr.splitlines()]
        outcome = f"failed in another way:\n{ended.stderr[-2000:]}" if ended.returncode else "gone"
        print(f"{script.name}: {next(filter(None, said), outcome)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=["*"], help="names or globs, such as 'resume-*' or causes"
    )
    parser.add_argument("--time", default="300", help="seconds for each search (default 300)")
    parser.add_argument("--out", type=Path, default=Path("build/audit"), help="for the reports")
    parser.add_argument("--python", default=sys.executable, help="that has the trainers")
    arguments = parser.parse_args()
    parts = commands(arguments.python, arguments.time)
    chosen = []
    for glob in arguments.parts:
        if not (names := fnmatch.filter([*parts, "causes"], glob)):
            parser.error(f"{glob!r} is none of {', '.join(parts)}, causes")
        chosen += names
    lines = []
    for name in dict.fromkeys(chosen):
        print(f"\n=== {name}", flush=True)
        if name == "causes":
            show_causes(arguments.python)
            continue
        command, *words = parts[name]
        out = arguments.out / name
        status = subprocess.run(
            [sys.executable, "-m", "autotest", command, "--timeout=120", f"--out={out}", *words]
        ).returncode
        report = out / "report.json"
        tests = json.loads(report.read_text())["tests"] if report.exists() else []
        lines.append(
            f"{name}: exit status {status}, {sum(len(test['findings']) for test in tests)} finding(s)"
        )
    print("", *lines, sep="\n")


if __name__ == "__main__":
    main()
