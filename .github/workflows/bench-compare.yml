name: Benchmark comparison

on:
  pull_request:
    paths: ["refimpl/**", "bench/**"]

# This runs the pull request's code, so it can write nothing: it reports by its status and summary.
permissions:
  contents: read

concurrency:
  group: bench-compare-${{ github.event.pull_request.number }}
  cancel-in-progress: true

env:
  REFIMPL_REQUIRE_TPU_COMPILER: "1"

jobs:
  compare:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        part: [0, 1, 2, 3, 4, 5, 6, 7]
    steps:
      # HEAD is the pull request merged into its target, so HEAD~1 is the target.
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make setup
      # Naming the shell turns on pipefail.
      - shell: bash
        env:
          ARGS: --part ${{ matrix.part }} --parts ${{ strategy.job-total }}
        run: make --silent bench-compare | tee -a "$GITHUB_STEP_SUMMARY"
