# Shared by slurm_train.sh and slurm_test.sh: submit PARTITION JOB_NAME TOOL [arguments].
# GPUS, GPUS_PER_NODE, CPUS_PER_TASK and SRUN_ARGS mean what they do in the hosts' scripts. On a
# partition with no GPUs, the first two count CPU processes.
submit() {
  local tools tasks=${GPUS:-8} extra=()
  local per_node=${GPUS_PER_NODE:-$((tasks < 8 ? tasks : 8))}
  tools=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
  read -ra extra <<<"${SRUN_ARGS:-}"
  if [[ $(sinfo --noheader --partition="$1" --format=%G) == *gpu* ]]; then
    extra=(--gres="gpu:$per_node" ${extra[@]+"${extra[@]}"})
  fi
  export PYTHONPATH="$tools/..${PYTHONPATH:+:$PYTHONPATH}"
  exec srun --partition="$1" --job-name="$2" --ntasks="$tasks" --ntasks-per-node="$per_node" \
    --cpus-per-task="${CPUS_PER_TASK:-5}" --kill-on-bad-exit=1 ${extra[@]+"${extra[@]}"} \
    "${PYTHON:-python}" -u "$tools/$3" "${@:4}" --launcher=slurm
}
