#!/bin/bash
# install.sh VENV PIP_ARGUMENTS...: makes the environment, puts in a torch that suits this machine unless it has one,
# then installs the rest. Torch comes first because DeepSpeed builds against it.
set -euo pipefail
venv=$1
shift
[[ -x $venv/bin/python ]] || "${PYTHON:-python3}" -m venv "$venv"
pip=("$venv/bin/python" -m pip install --quiet)

if ! "$venv/bin/python" -c "import torch" 2>/dev/null; then
    torch=${TORCH:-torch==2.13.0}
    echo "Installing $torch into $venv." >&2
    # A cluster's login node has no GPU, but its compute nodes do.
    if [[ -n ${TORCH:-} ]] || nvidia-smi -L >/dev/null 2>&1 || { command -v sbatch >/dev/null && [[ -z ${CI:-} ]]; }; then
        "${pip[@]}" $torch
    else  # the CPU build is a tenth of the size: from pip's own sources if they have it, else from PyTorch's
        "${pip[@]}" "$torch+cpu" 2>/dev/null ||
            "${pip[@]}" "$torch" --index-url https://download.pytorch.org/whl/cpu ||
            "${pip[@]}" "$torch"
    fi
fi
echo "Installing mrc-ds into $venv." >&2
"${pip[@]}" "$@"
# A CUDA build of torch brings its own NVRTC. With any other, these let the kernels be compiled all the same.
"$venv/bin/python" -c "import sys, torch; sys.exit(not torch.version.cuda and sys.platform == 'linux')" ||
    "${pip[@]}" cuda-bindings nvidia-cuda-nvrtc
