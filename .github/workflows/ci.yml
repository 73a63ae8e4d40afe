name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

# Without this, a compiler that failed to install would only skip the checks that need it.
env:
  REFIMPL_REQUIRE_TPU_COMPILER: "1"

jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  versions:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: test-oldest, python: "3.13" }
          - { target: test-newest, python: "3.12" }
          - { target: test-vision, python: "3.11" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make ${{ matrix.target }}
