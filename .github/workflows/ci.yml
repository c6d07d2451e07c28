name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      # PyPI's torch brings gigabytes of CUDA libraries, and the runner has no GPU.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # One check installs from a clone of this one.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Run every check
        # As root, for apt and for the tests that make network namespaces.
        run: |
          sudo git config --system --add safe.directory '*'
          sudo env "PATH=$PATH" "PIP_EXTRA_INDEX_URL=$PIP_EXTRA_INDEX_URL" .ci/run
