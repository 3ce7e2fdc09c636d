name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.os }}, ${{ matrix.versions.name }} JAX
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15] # x86-64, aarch64, arm64
        versions:
          - { name: oldest, python: "3.11", jax: "jax==0.7.2" }
          - { name: newest, python: "3.13", jax: "jax" }
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: ${{ matrix.versions.python }}
      # One resolve, so that Flax and Orbax are the latest releases that accept this JAX.
      - run: uv venv --allow-existing && uv pip install -e ".[test]" "${{ matrix.versions.jax }}"
      - run: uv run --no-sync pytest

  checks:
    name: lint, types, tests and the built wheel
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - run: .ci/run
