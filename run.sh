#!/usr/bin/env bash
# Runs fixedpoint_flow in an environment of its own, which it makes on first use.
#
#   ./run.sh                 the default pipeline, experiments/matching.py, in the quick preset
#   ./run.sh FLAG...         python -m fixedpoint_flow.main FLAG...; without --config or --mode,
#                            on the paper's method, experiments/online.py
#   ./run.sh test [ARG...]   the tests; each ARG goes to pytest
#
# EXTRAS=hf (or chem, torch, mauve, wandb; comma-separated) adds optional packages. A machine with an
# NVIDIA GPU also gets the CUDA packages that suit it, unless EXTRAS has cuda, cuda12, tpu or cpu.
# VENV names the environment's folder, and PYTHON the interpreter that makes it.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=${VENV:-$root/.venv}
python=${PYTHON:-python3}
IFS=', ' read -ra extras <<<"${EXTRAS:-}"

wants() { [[ " ${extras[*]-} " =~ \ ($1)\  ]]; }
is_new_enough() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' &>/dev/null; }
fail() { echo "error: $1" >&2 && exit 1; }

if ! wants 'cuda|cuda12|tpu|cpu' &&
  gpu=$(nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null); then
  # CUDA 13 needs driver 580 and compute capability 7.5.
  extras+=("$(awk -F, 'NR == 1 { print ($1 + 0 >= 580 && $2 + 0 >= 7.5) ? "cuda" : "cuda12" }' <<<"$gpu")")
fi
if [[ ${1:-} == test ]]; then extras+=(dev); fi
listed=
for extra in ${extras[@]+"${extras[@]}"}; do
  [[ $extra == cpu ]] || listed=${listed:+$listed,}$extra
done

stamp=$venv/installed-$(cksum <<<"$root $listed $(cat "$root/setup.py")" | cut -d' ' -f1)
if [[ ! -f $stamp ]]; then
  if ! [[ -x $venv/bin/pip ]] || ! is_new_enough "$venv/bin/python"; then
    is_new_enough "$python" ||
      fail "$python is not Python 3.11 or later; name one, as in PYTHON=python3.12 ./run.sh"
    if [[ -n ${VENV:-} && -x $venv/bin/pip ]]; then
      fail "$venv has a Python before 3.11; delete it, or name another folder as VENV"
    fi
    [[ -n ${VENV:-} ]] || rm -rf "$venv"
    "$python" -m venv "$venv"
  fi
  echo "Installing into $venv" >&2
  if wants torch && [[ $(uname) == Linux ]]; then
    # The usual build would bring CUDA libraries of its own, in place of those that JAX needs.
    "$venv/bin/pip" install --quiet 'torch>=2.6' --index-url https://download.pytorch.org/whl/cpu >&2
  fi
  "$venv/bin/pip" install --quiet --editable "$root${listed:+[$listed]}" >&2
  touch "$stamp"
fi

if [[ ${1:-} == test ]]; then
  cd "$root"
  exec "$venv/bin/python" -m pytest --numprocesses=auto --maxprocesses=4 "${@:2}"
fi
if (($# == 0)); then
  set -- --config="$root/experiments/matching.py"
elif [[ ! " $* " =~ \ --(config|mode)[=\ ] ]]; then
  echo "These flags apply to experiments/online.py. For the default pipeline, add --config=matching." >&2
  set -- --config="$root/experiments/online.py" "$@"
fi
exec "$venv/bin/python" -m fixedpoint_flow.main "$@"
