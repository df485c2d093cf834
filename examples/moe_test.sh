#!/usr/bin/env bash
# The example checks its own result. This runs it as a newcomer would, and with awkward sizes.
set -euo pipefail
moe=$1

"$moe" | grep '^OK: 2 ranks'
"$moe" --ranks 5 --tokens 33 | grep '^OK: 5 ranks'
"$moe" --ranks=1 --tokens=0 --device ' CPU ' | grep '^OK: 1 ranks'
if message=$("$moe" --device gpu 2>&1); then exit 1; fi
grep 'must be one of: cpu, cuda, hip' <<<"$message"
