# Sourced by the commands beside it: an environment of its own with TRL, peft, Lightning, DeepSpeed and torchtitan.
export VENV=${VENV:-build/trainers-venv}
extras=transformers
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"
export DS_ACCELERATOR=cpu DS_BUILD_OPS=0 HF_HUB_OFFLINE=1

install() { python -m pip install --quiet --no-compile --constraint launch/constraints.txt "$@"; }
install trl==1.21.0 peft==0.22.0 datasets==5.2.0 lightning==2.6.6
# Their own requirements would bring CUDA's libraries, and a `datasets` that is too old for transformers.
install --no-deps deepspeed==0.20.4 torchtitan==0.3.0 torchdata==0.11.0 torch_checkpointing==0.1.1 \
    spmd_types==0.2.3 triton==3.9.0
install --no-warn-conflicts einops hjson msgpack ninja py-cpuinfo pydantic tensorboard tyro
