#!/usr/bin/env bash
# Train in N processes on this node: one for each GPU, or on the CPU where there is none.
# For several nodes, set NNODES, NODE_RANK, MASTER_ADDR and PORT on each.
set -euo pipefail
if [ $# -lt 2 ]; then
  echo "usage: $0 CONFIG N [flags of train.py]" >&2
  exit 2
fi
tools=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
export PYTHONPATH="$tools/..${PYTHONPATH:+:$PYTHONPATH}"
exec "${PYTHON:-python}" "$tools/train.py" "$1" --nproc "$2" "${@:3}"
