#!/usr/bin/env bash
# Score a checkpoint in N processes on this node: one for each GPU, or on the CPU where there is none.
# For several nodes, set NNODES, NODE_RANK, MASTER_ADDR and PORT on each.
set -euo pipefail
if [ $# -lt 3 ]; then
  echo "usage: $0 CONFIG CHECKPOINT N [flags of test.py]" >&2
  exit 2
fi
tools=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
export PYTHONPATH="$tools/..${PYTHONPATH:+:$PYTHONPATH}"
exec "${PYTHON:-python}" "$tools/test.py" "$1" "$2" --nproc "$3" "${@:4}"
