# Runs on pushes, which only those with write access can make, and never on pull requests.
#
# That alone does not protect the self-hosted runner: a pull request from a fork runs its own copy
# of the workflows, and can add a job for any runner. Before you attach one to a public repository,
# require approval for all external contributors (Settings > Actions > General), and in an
# organisation put it in a runner group that only this workflow, on main, may use.
name: gpu

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}

jobs:
  gpu:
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
