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

env:
  # fakecuda needs the CPU-only build of torch, and the one with CUDA would fill the runner's disk.
  # If pip takes that one all the same, .ci/run leaves out the steps on fakecuda, and says so.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  oldest-and-newest-python:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", wrapt: "wrapt==2.4.*" }
          - { python: "3.14", wrapt: wrapt }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install torch==2.13.0 '${{ matrix.wrapt }}' --editable '.[test,bench]'
      - run: python -m pytest --numprocesses auto --dist worksteal
