name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  run:
    runs-on: ubuntu-latest
    # The RDMA guest is made from the host's Debian archive.
    container: debian:12
    timeout-minutes: 180
    steps:
      - run: apt-get update && apt-get install --yes git python3-pip xz-utils
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: git config --global --add safe.directory "$PWD"
      - if: github.event_name == 'push' || github.event_name == 'pull_request'
        run: .ci/run
      - if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
        run: .ci/full
