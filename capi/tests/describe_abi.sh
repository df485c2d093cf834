#!/usr/bin/env bash
# Prints what a compiled program depends on, one fact to a line.
# Usage: describe_abi.sh CC LIBRARY HEADER TYPES_ARCHIVE LAYOUTS_AWK RENAMES_SED
set -euo pipefail
cc=$1 library=$2 header=$3 types=$4 layouts=$5 renames=$6
prototypes=$(mktemp)
trap 'rm -f "$prototypes"' EXIT
{
  "${cc%gcc}objdump" -p "$library" | awk '$1 == "SONAME" { print "soname " $2 }'
  "${cc%gcc}nm" --dynamic --defined-only "$library" | awk '$2 != "A" { print "symbol " $3 }'
  "$cc" -x c -dM -E "$header" | sed -nE '/^#define MORI_(H_|VERSION) /d; s/^#define (MORI_)/constant \1/p'
  "$cc" -x c -fsyntax-only -aux-info "$prototypes" "$header"
  sed -nE 's/.* extern (.*[^ ]) ?\b(mori_\w+) (\(.*\));$/function \2\3 -> \1/p' "$prototypes"
  "${cc%gcc}objdump" --dwarf=info "$types" | awk -f "$layouts" | sed -f "$renames"
} | LC_ALL=C sort -u
