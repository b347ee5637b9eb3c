#!/usr/bin/env bash
# The doctor, and then the op suite, with one rank for each GPU. From the repository's root, on a shared file system:
#   launch/run --collect-only -q   # once, to install
#   sbatch launch/slurm.sbatch
# Arguments go to pytest. For CPUs: DEVICE=cpu sbatch --gpus-per-node=0 launch/slurm.sbatch
#SBATCH --job-name=autotest
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --time=00:30:00
set -euo pipefail
srun "${VENV:-.venv}/bin/python" -m autotest doctor --device "${DEVICE:-cuda}"
srun "${VENV:-.venv}/bin/python" -m pytest -o testpaths=tests/ops \
    "--autotest-device=${DEVICE:-cuda}" "--autotest-json=autotest-$SLURM_JOB_ID.json" "$@"
