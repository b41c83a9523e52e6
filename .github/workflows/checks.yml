name: checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", pins: "torch==2.9.0 transformers==5.16.0 deepspeed==0.20.3" }
          - { python: "3.11", pins: "--constraint constraints.txt" }
          - { python: "3.13", pins: "torch==2.14.1" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: .ci/run
        env:
          PINS: ${{ matrix.pins }}
          PIP_NO_CACHE_DIR: "1" # torch and its CUDA libraries fill most of a runner's disk
