name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      # A runner is sure to have only 14 GB free, and the environment with torch's CUDA libraries takes about 7 GB.
      - name: Free disk space
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet

      # .ci/run installs its Debian packages only as root, so it runs in a container. The container may not make a
      # network namespace, so the tests that start a Slurm cluster skip. --init reaps the workers that tests kill.
      - name: Lint, verify the leaderboards, build their site, and test
        run: >-
          docker run --rm --init --shm-size 2g --env PIP_NO_CACHE_DIR=1
          --volume "$GITHUB_WORKSPACE:/plbench" --workdir /plbench
          python:3.11-bookworm .ci/run
