name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  UV_TORCH_BACKEND: cpu

jobs:
  cpu:
    runs-on: ubuntu-latest # has Chromium and Go
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install actionlint
        run: |
          go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.12
          echo "$(go env GOPATH)/bin" >> "$GITHUB_PATH"
      - run: make test ARGS=--junitxml=reports/junit.xml
      - if: always()
        uses: ./.github/actions/keep-report
        with:
          name: cpu

  other-releases:
    strategy:
      fail-fast: false
      matrix:
        target: [test-lowest, test-newest-jax]
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install -c requirements-dev.txt uv
      - run: make ${{ matrix.target }} PYTHON=python
