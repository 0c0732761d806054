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

  gpu:
    # A pull request from a fork must not run its code on our own machine.
    if: github.event_name != 'pull_request' || !github.event.pull_request.head.repo.fork
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: make test-gpu ARGS=--junitxml=reports/junit.xml
      - if: always()
        uses: ./.github/actions/keep-report
        with:
          name: gpu
