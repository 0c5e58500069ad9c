#!/usr/bin/env bash
# Score a checkpoint under Slurm.
set -euo pipefail
if [ $# -lt 4 ]; then
  echo "usage: $0 PARTITION JOB_NAME CONFIG CHECKPOINT [flags of test.py]" >&2
  exit 2
fi
source "$(dirname -- "${BASH_SOURCE[0]}")/slurm.sh"
submit "$1" "$2" test.py "${@:3}"
