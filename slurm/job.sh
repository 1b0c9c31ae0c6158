# What the job scripts share: finding Python, starting the ranks, and requeueing. They source it; do not submit it.

trap 'warned=1; [[ -n ${step:-} ]] && kill -USR1 "$step"' USR1  # the time limit is near; srun passes this on
# Pre-emption or scancel. Slurm tells the ranks itself, and srun would kill them if we told it. Wait while they save.
trap 'terminated=1' TERM

if [[ -n ${MRC_SETUP:-} ]]; then  # modules, conda
    [[ -r $MRC_SETUP ]] || { echo "error: MRC_SETUP names $MRC_SETUP, which cannot be read." >&2; exit 2; }
    source "$MRC_SETUP"
fi

python=
has_package='import importlib.util, sys; sys.exit(not importlib.util.find_spec("mrc_ds"))'
for candidate in "${MRC_PYTHON:-}" python python3 "$here/../.venv/bin/python"; do
    # -P: the submit folder may be the checkout, in which any Python would find the package but not its needs.
    if [[ -n $candidate ]] && "$candidate" -P -c "$has_package" 2>/dev/null; then
        python=$(command -v "$candidate")
        break
    fi
done
if [[ -z $python ]]; then
    echo "error: no Python here has mrc-ds. Run \`make setup\`, activate its environment, or set MRC_SETUP." >&2
    exit 2
fi

run_ranks() {
    # From Slurm 22.05 to 23.11, srun does not inherit --cpus-per-task.
    local layout=(--cpus-per-task="${SLURM_CPUS_PER_TASK:-1}") gpus=${SLURM_GPUS_ON_NODE:-0} status
    if ((gpus > 0)); then  # one rank for each GPU, with every GPU in sight, which NCCL needs
        local cpus=$((SLURM_CPUS_ON_NODE / gpus))
        layout=(--ntasks=$((SLURM_JOB_NUM_NODES * gpus)) --ntasks-per-node="$gpus" --gpu-bind=none)
        if ((cpus > 0)); then layout+=(--cpus-per-task="$cpus"); else layout+=(--overcommit); fi
        if ((cpus < 2)); then  # a rank launches kernels on one CPU while it builds batches on another
            echo "warning: this job has $SLURM_CPUS_ON_NODE CPU(s) for $gpus GPU(s) on a node, so the GPUs will wait." \
                "Add --cpus-per-gpu=4 to sbatch." >&2
        fi
    fi

    # The ranks meet at an address and port derived from the job, whatever the submitting shell had set.
    env -u MASTER_ADDR -u MASTER_PORT -u RANK -u WORLD_SIZE \
        srun --kill-on-bad-exit=1 "${layout[@]}" "$python" -P -m mrc_ds "$@" &
    step=$!
    while kill -0 "$step" 2>/dev/null; do wait "$step"; done  # a signal ends `wait` early
    wait "$step"
    status=$?

    ((status == 128 + $(kill -l USR1))) && warned=1  # the signal may have gone to the ranks alone
    if ((status != 0)) && [[ -n ${warned:-} && -z ${terminated:-} ]]; then
        echo "The time limit is near. Requeueing." >&2
        scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
    fi
    exit "$status"
}
