#!/usr/bin/env bash
# In the guest: samples of the suites, with ranks on several nodes that RDMA joins.
set -euo pipefail
export MORI_TRANSPORT=verbs
unset XML_OUTPUT_FILE

platform=cpu_threads

# Usage: sample TEST LAYOUT CASE...
sample() {
  local cases=("${@:3}")
  "$1" --brief --nodes "$2" --gtest_filter="$(printf '*.%s/'"$platform:" "${cases[@]}")" |
    tee "$TMPDIR/log"
  if grep '^\[  SKIPPED \]' "$TMPDIR/log"; then exit 1; fi
  grep -q '^\[       OK \]' "$TMPDIR/log"
}

sample mori/shmem/tests/shmem_test apart '*'
sample mori/shmem/tests/device_test last '*'
sample mori/ops/collectives/tests/streams_test halves 'AGraphReplays*' 'ManyDifferentCalls*'
sample mori/ops/moe/tests/moe_test last 'TopSix*' 'Fp8Rows*' 'Hidden2880' 'ARankWithNoTokens*'
sample mori/ops/moe/tests/overlap_test halves 'NoHalfWaits*' 'DispatchesInARow*'
sample mori/ops/moe/tests/backward_test apart '*'
sample mori/ops/moe/tests/shrink_test halves '*'
sample mori/comm/tests/register_test apart '*'

# With the GPU that the CPU plays, whose memory is registered, flushed and staged as a GPU's is.
platform=lanes32_threads
sample mori/shmem/tests/shmem_test apart '*'
sample mori/ops/moe/tests/moe_test last 'Fp8Rows*'
