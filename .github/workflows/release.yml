name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  package:
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        include:
          - {architecture: amd64, target: x86_64-unknown-linux-gnu}
          - {architecture: arm64, target: aarch64-unknown-linux-gnu}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - run: packaging/release check-tag "$GITHUB_REF_NAME"
      - name: Install the tools
        run: |
          sudo apt-get update
          sudo apt-get install --no-install-recommends debian-archive-keyring python3-venv qemu-user
          rustup update stable
          rustup target add ${{ matrix.target }}
          python3 -m venv "$RUNNER_TEMP/zig"
          "$RUNNER_TEMP/zig/bin/pip" install -r packaging/requirements.txt
          echo "$RUNNER_TEMP/zig/bin" >>"$GITHUB_PATH"
      - run: |
          binary=$(packaging/binary ${{ matrix.architecture }})
          packaging/release package "$binary" target/artifacts
      - uses: actions/upload-artifact@v4
        with: {name: "${{ matrix.architecture }}", path: target/artifacts}

  publish:
    needs: package
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: actions/download-artifact@v4
        with: {path: target/artifacts, merge-multiple: true}
      - run: packaging/release checksum target/artifacts
      - run: docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
      - run: packaging/release publish target/artifacts "ghcr.io/$GITHUB_REPOSITORY"
