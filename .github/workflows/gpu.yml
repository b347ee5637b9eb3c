# Not on pull requests: a self-hosted runner must not run a stranger's code.
name: gpu
on:
  push:
    branches: [main]
  workflow_dispatch:
permissions:
  contents: read
jobs:
  ops:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: launch/gpu
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: reports
          include-hidden-files: true
          path: |
            build/gpu.*
            .autotest/
