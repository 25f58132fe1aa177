# Builds and tests a wheel on each processor, and the portable one. For a tag, it attaches them to
# a draft release.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { processor: x86_64, runner: ubuntu-24.04 }
          - { processor: aarch64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last is `python3`. The first has CPython's own tests of executors.
          python-version: |
            3.13
            3.11
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install stable --profile minimal
      # Several builds of torch need the room.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: scripts/test
      - run: scripts/test release
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.processor }}
          path: target/wheels

  release:
    if: github.ref_type == 'tag'
    needs: wheel
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
      - run: gh release create "$GITHUB_REF_NAME" --draft --generate-notes x86_64/* aarch64/*manylinux*.whl
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
