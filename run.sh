#!/usr/bin/env bash
# Runs fixedpoint_flow in an environment of its own, which it makes on first use.
#
#   ./run.sh                 the best chain, experiments/matching.py, in the quick preset
#   ./run.sh FLAG...         python -m fixedpoint_flow.main FLAG...; without --config or --mode,
#                            on the paper's method, experiments/online.py
#   ./run.sh test [ARG...]   the tests; each ARG goes to pytest
#
# EXTRAS=cuda (or cuda12, tpu, torch, hf, mauve, wandb; comma-separated) adds optional packages.
# Without it, a machine with an NVIDIA GPU gets the CUDA packages that suit it.
# VENV names the environment's folder, and PYTHON the interpreter that makes it.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=${VENV:-$root/.venv}
extras=${EXTRAS:-}
if [[ -z ${EXTRAS+set} ]] &&
  gpu=$(nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null); then
  # CUDA 13 needs driver 580 and compute capability 7.5.
  extras=$(awk -F, 'NR == 1 { print ($1 + 0 >= 580 && $2 + 0 >= 7.5) ? "cuda" : "cuda12" }' <<<"$gpu")
fi
if [[ ${1:-} == test ]]; then extras=${extras:+$extras,}dev; fi

stamp=$venv/installed-$(cksum <<<"$root $extras $(cat "$root/setup.py")" | cut -d' ' -f1)
if [[ ! -f $stamp ]]; then
  echo "Installing into $venv" >&2
  [[ -x $venv/bin/pip ]] || "${PYTHON:-python3}" -m venv "$venv"
  "$venv/bin/pip" install --quiet --editable "$root${extras:+[$extras]}" >&2
  touch "$stamp"
fi

if [[ ${1:-} == test ]]; then
  cd "$root"
  exec "$venv/bin/python" -m pytest --numprocesses=auto --maxprocesses=4 "${@:2}"
fi
if (($# == 0)); then
  set -- --config="$root/experiments/matching.py"
elif [[ ! " $* " =~ \ --(config|mode)[=\ ] ]]; then
  echo "These flags apply to experiments/online.py. For the best chain, add --config=matching." >&2
  set -- --config="$root/experiments/online.py" "$@"
fi
exec "$venv/bin/python" -m fixedpoint_flow.main "$@"
