name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  run:
    runs-on: ubuntu-latest
    # The RDMA guest is made from the host's Debian archive.
    container: debian:12
    timeout-minutes: 120
    steps:
      - run: apt-get update && apt-get install --yes git python3-pip xz-utils
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: git config --global --add safe.directory "$PWD"
      - run: .ci/run
