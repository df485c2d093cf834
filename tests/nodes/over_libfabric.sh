#!/usr/bin/env bash
# Usage: over_libfabric.sh LIBFABRIC MORI
# Samples of the suites, with ranks on several nodes that libfabric's `tcp` provider joins.
set -euo pipefail
LD_LIBRARY_PATH=$(dirname "$(readlink -f "$1")")
export LD_LIBRARY_PATH MORI_TRANSPORT=libfabric FI_PROVIDER=tcp MORI_SOCKET_IFNAME=lo MORI_LOG=info
unset XML_OUTPUT_FILE
log=$TEST_TMPDIR/log
trap '(($? == 0)) || tail -n 200 "$log"' EXIT

"$2" info >"$log"
grep -q '^libfabric lo: provider tcp' "$log"

platform=cpu_threads

# Usage: sample TEST LAYOUT CASE...
sample() {
  local cases=("${@:3}")
  "$1" --brief --nodes "$2" --gtest_filter="$(printf '*.%s/'"$platform:" "${cases[@]}")" &>"$log"
  if grep -E '^\[  SKIPPED \]|reached by TCP|connected to .* by tcp' "$log"; then exit 1; fi
  grep '^\[       OK \]' "$log"
  grep -q 'NIC 0 is lo (libfabric, provider tcp' "$log"
  grep -q 'the rail from lo to .* is up' "$log"
}

sample mori/shmem/tests/shmem_test apart '*'
sample mori/ops/collectives/tests/streams_test halves 'AGraphReplays*' 'ManyDifferentCalls*'
sample mori/ops/moe/tests/moe_test last 'TopSix*' 'Fp8Rows*' 'ARankWithNoTokens*'
sample mori/ops/moe/tests/shrink_test halves '*'

platform=cpu_processes
sample mori/ops/moe/tests/moe_test halves 'TopSix*'
sample mori/ops/moe/tests/failure_test apart 'AKilledRank*'

platform=lanes32_threads
sample mori/ops/moe/tests/moe_test last 'Fp8Rows*'
