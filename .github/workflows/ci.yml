name: CI
on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 3 * * 1"
permissions:
  contents: read
jobs:
  readme:
    name: The README's commands
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # With CI set, a missing provider fails its tests. These packages give webgpu a software adapter.
      - run: sudo apt-get update -q && sudo apt-get install -y -q mesa-vulkan-drivers libvulkan1
      - run: make
      - name: Install a browser that has WebNN
        run: echo "STUDYKIT_WEBNN_BROWSER=$(.venv/bin/python tests/webnn_browser.py "$RUNNER_TEMP/webnn")" >> "$GITHUB_ENV"
      - run: make test
      - run: make lint docs
      - run: make test-slow test-extended
        if: github.event_name == 'schedule'
      - uses: actions/upload-artifact@v4
        with:
          name: default-study
          path: results
