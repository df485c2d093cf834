#!/usr/bin/env bash
# Runs a test that needs only Python's standard library.
# Usage: python.sh PYTHON SCRIPT
set -euo pipefail
exec "$(realpath "$1")" -B "$2"
