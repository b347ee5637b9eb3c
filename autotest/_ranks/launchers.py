"""Which launcher started this process, from its environment alone. Every pytest run imports this."""

import os
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Launch:
    """The launcher that started this process, and the process's place among its ranks."""

    launcher: str  # torchrun, mpi or slurm
    rank: int
    size: int


# The variables for the rank and the size. torchrun comes first, as it may run under either of the others.
_VARIABLES = (
    ("torchrun", "RANK", "WORLD_SIZE"),
    ("mpi", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("mpi", "PMI_RANK", "PMI_SIZE"),
    ("slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("slurm", "SLURM_PROCID", "SLURM_NTASKS"),
)
# The processes that a rank starts inherit its environment, but are no ranks. This marks them.
OWNER = "AUTOTEST_RANK_OF"


def detect(environ: Mapping[str, str] = os.environ) -> Launch | None:
    for launcher, rank, size in _VARIABLES:
        if not (environ.get(rank, "").isdigit() and environ.get(size, "").isdigit()):
            continue
        if launcher == "torchrun" and "MASTER_PORT" not in environ:
            continue
        if rank == "PMI_RANK" and _is_srun(environ) and "MPI_LOCALRANKID" not in environ:
            continue  # srun sets these too, whichever MPI mpi4py was built for
        if launcher == "slurm" and not _is_srun(environ):
            continue  # a batch script has these too, although it runs only once
        if launcher == "slurm" and (environ[size] == "1" or _is_typed_in_a_shell(environ)):
            return None  # as under `srun --pty bash`: no other task runs this command
        if environ.get(OWNER) != signature(environ):
            return Launch(launcher, int(environ[rank]), int(environ[size]))
    return None


def _is_srun(environ: Mapping[str, str]) -> bool:
    step = environ.get("SLURM_STEP_ID", environ.get("SLURM_STEPID", ""))
    # The steps that Slurm makes for itself, such as salloc's shell, have numbers at the end of the range.
    return int(step) < 2**31 if step.isdigit() else "SLURM_STEP_NUM_TASKS" in environ


def _is_typed_in_a_shell(environ: Mapping[str, str]) -> bool:
    """The tasks of an `srun` that such a shell starts inherit its variables, but not its terminal."""
    return "SLURM_PTY_PORT" in environ and os.isatty(0) and environ.get("SLURM_TASK_PID") != str(os.getpid())


def signature(environ: Mapping[str, str] = os.environ) -> str:
    """Changes whenever a launcher starts a new set of ranks."""
    names = ("MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE", "PMI_FD", "SLURM_STEP_ID")
    return ",".join(
        environ.get(name, "") for name in (*names, *(name for row in _VARIABLES for name in row[1:]))
    )
