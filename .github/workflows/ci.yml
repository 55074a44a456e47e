name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      # The script takes some of NVIDIA's drivers from Debian 12's packages.
      image: rust:1.95-bookworm
      # Tests leave orphans, which an init process must reap.
      options: --init
    steps:
      - uses: actions/checkout@v4
        with:
          # Cargo installs from this clone, and the check of compatibility reads an old commit.
          fetch-depth: 0
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Install what the image lacks
        run: |
          git config --global --add safe.directory '*'
          rustup component add clippy rustfmt
          apt-get update
          apt-get install -y python3-venv
      - run: .ci/run
