#!/usr/bin/env bash
# The example checks itself against one process. This also checks that the model learns.
set -euo pipefail
train=$1

"$train" | awk '{ print } /^step/ { last = $4 + 0; if (!first) first = last } /^OK: 2 ranks/ { ok = 1 }
  END { exit !(ok && last < first / 2) }'
"$train" --ranks 5 --tokens 3 --steps 4 | grep '^OK: 5 ranks'
