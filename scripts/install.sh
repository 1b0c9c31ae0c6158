#!/bin/bash
# install.sh VENV PIP_ARGUMENTS...: makes the environment, puts in a torch that suits this machine unless it has one,
# then installs the rest. Torch comes first because DeepSpeed builds against it.
# TORCH gives pip's arguments for torch. TORCH_BUILD, such as cu126, pypi or cpu, names a build and replaces any other.
set -euo pipefail
venv=$1
shift
[[ -x $venv/bin/python ]] || "${PYTHON:-python3}" -m venv "$venv"
python=$venv/bin/python
pip=("$python" -m pip install --quiet)
torch=torch==2.13.0
index=https://download.pytorch.org/whl

ask_cards() { nvidia-smi --query-gpu="$1" --format=csv,noheader 2>/dev/null; }

# Prints `cpu`, `pypi` (PyPI's build, which is for CUDA 13), or the name of another of PyTorch's builds.
suitable_build() {
    local driver cards oldest newest
    if ! driver=$(ask_cards driver_version) || [[ $driver != [0-9]* ]]; then
        if command -v sbatch >/dev/null && [[ -z ${CI:-} ]]; then
            echo "This looks like a cluster's login node, with no GPU to ask. If the compute nodes have V100s or" \
                "drivers before R580, set up on one of them, or with TORCH_BUILD=cu126." >&2
            echo pypi
        else
            echo cpu
        fi
        return
    fi
    driver=${driver%%.*}
    cards=$(ask_cards compute_cap | tr -d . | grep -x '[0-9]\+' | sort -n) || true  # 7.5 becomes 75
    oldest=$(head -n1 <<<"${cards:-0}") newest=$(tail -n1 <<<"${cards:-0}")
    if ((driver >= 580 && oldest >= 75)); then
        echo pypi
    elif ((driver >= 525 && oldest >= 50 && newest <= 90)); then
        echo cu126
    elif ((driver >= 525 && oldest >= 75)); then
        echo cu129
    else
        echo "error: no build of $torch serves the driver R$driver with these cards: $(ask_cards name | sort -u | paste -sd,)." \
            "It needs R525 or later, and cannot mix cards before the T4 with cards after the H200." \
            "Update the driver, or choose a build, as with TORCH_BUILD=cu126 or TORCH_BUILD=cpu." >&2
        return 2
    fi
}

install_torch() {
    echo "Installing $torch ($1) into $venv." >&2
    case $1 in
    pypi) "${pip[@]}" "${torch/==/===}" ;;  # with only ==, pip would keep a build such as +cpu
    cpu)  # a tenth of the size: from pip's own sources if they have it, else from PyTorch's
        "${pip[@]}" "$torch+cpu" 2>/dev/null || "${pip[@]}" "$torch+cpu" --index-url "$index/cpu" || "${pip[@]}" "$torch" ;;
    *) "${pip[@]}" "$torch+$1" --index-url "$index/$1" ;;
    esac
}

if [[ -n ${TORCH_BUILD:-} ]]; then
    install_torch "$TORCH_BUILD"
elif ! "$python" -c "import torch" 2>/dev/null; then
    if [[ -n ${TORCH:-} ]]; then
        echo "Installing $TORCH into $venv." >&2
        "${pip[@]}" $TORCH
    else
        build=$(suitable_build)
        install_torch "$build"
    fi
fi
echo "Installing mrc-ds into $venv." >&2
"${pip[@]}" "$@"

# cuda-core builds the kernels. It needs newer bindings than torch does, of the same major CUDA version, and says so
# only in its extras. A CUDA build of torch brings its own NVRTC; any other needs one.
if [[ $(uname) == Linux ]]; then
    cuda=$("$python" -c "import torch; print(torch.version.cuda or '')")
    if [[ -n $cuda ]]; then
        "${pip[@]}" "cuda-core[minimal-sysctk${cuda%%.*}]"
    else
        "${pip[@]}" "cuda-core[minimal-sysctk13]" nvidia-cuda-nvrtc
    fi
    "$python" -c "import cuda.core" || echo "warning: cuda-core cannot be imported, so slower kernels will run." >&2
fi

if ask_cards driver_version >/dev/null && ! "$python" -c "import torch; torch.ones(1, device='cuda') + 1" 2>/dev/null; then
    echo "warning: the torch in $venv cannot use this machine's GPU. \`mrc-ds doctor\` says why." >&2
fi
