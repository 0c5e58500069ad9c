#!/usr/bin/env bash
# Train under Slurm. WORK_DIR is optional, so mmdet's and mmseg's forms both work.
set -euo pipefail
if [ $# -lt 3 ]; then
  echo "usage: $0 PARTITION JOB_NAME CONFIG [WORK_DIR] [flags of train.py]" >&2
  exit 2
fi
source "$(dirname -- "${BASH_SOURCE[0]}")/slurm.sh"
if [[ $# -ge 4 && $4 != -* ]]; then
  set -- "${@:1:3}" --work-dir "${@:4}"
fi
submit "$1" "$2" train.py "${@:3}"
