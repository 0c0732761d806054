# Finds the release that breaks us before a user does. It blocks no pull request.
name: unpinned

on:
  schedule:
    - cron: "23 4 * * 1,4"
  workflow_dispatch:

permissions:
  contents: read

env:
  UV_TORCH_BACKEND: cpu

jobs:
  newest:
    runs-on: ubuntu-latest # has Chromium
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.x"
      - run: pip install uv
      - run: make test-unpinned PYTHON=python NEWEST_PYTHON="$(command -v python)"
      - if: failure()
        uses: actions/upload-artifact@v6
        with:
          name: report-unpinned
          path: reports/
