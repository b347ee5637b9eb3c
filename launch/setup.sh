# Sourced by the commands beside it: makes the virtual environment if needed, and activates it.
# VENV picks another folder than .venv, CONSTRAINTS other pins, and PYTHON the interpreter to make it with.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
venv=${VENV:-.venv}
constraints=${CONSTRAINTS:-launch/constraints.txt}
extras=${extras:-dev}
wanted=$({ pwd; cat pyproject.toml "$constraints"; } | cksum)

[ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
if [ "$(cat "$venv/installed-$extras" 2>/dev/null)" != "$wanted" ]; then
    echo "Installing torch and autotest[$extras] into $venv; the first time, this takes some minutes." >&2
    "$venv/bin/python" -m pip install --quiet --no-compile --constraint "$constraints" torch
    "$venv/bin/python" -m pip install --quiet --no-compile --constraint "$constraints" --editable ".[$extras]"
    # pip would compile on one core, and also other projects' tests and hundreds of models that nothing imports.
    # A few files are for newer Pythons and fail, as they do under pip.
    "$venv/bin/python" -m compileall -qq -j 0 -x 'site-packages/(.*/tests|transformers/models/.*)/' "$venv/lib" || true
    echo "$wanted" > "$venv/installed-$extras"
fi
# shellcheck disable=SC1091
source "$venv/bin/activate"
# Many containers set this. Each start would then compile autotest and pytest's plugins anew, for a second.
unset PYTHONDONTWRITEBYTECODE
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
# DTensor picks some strategies in hash order, which would make some findings come and go.
export PYTHONHASHSEED=${PYTHONHASHSEED:-0}
