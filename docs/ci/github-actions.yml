name: Delegation

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  delegation:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      # pytest can stop before it loads the plugin. No earlier run's report may be left then.
      - run: rm -rf reports
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: pip install -r requirements.txt pytest-xdist

      - uses: actions/cache/restore@v4
        with:
          path: .pytest_cache/d/delegation
          key: delegation-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: delegation-

      - name: Check delegation
        run: >-
          pytest -n auto --delegation-report --junitxml=reports/junit.xml
          --delegation-markdown=reports/delegation.md
          --delegation-html=reports/delegation.html

      - name: Keep files for the cases that failed
        if: ${{ failure() && hashFiles('reports/junit.xml') != '' }}
        continue-on-error: true
        run: pytest -n auto --lf --last-failed-no-failures=none --delegation-artifacts=reports/cases

      - name: Show the summary
        if: ${{ always() && hashFiles('reports/delegation.md') != '' }}
        run: cat reports/delegation.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ always() }}
        with:
          name: delegation
          path: reports
      # Saved after a failure too: the findings of a red run are as good as any.
      - uses: actions/cache/save@v4
        if: ${{ always() }}
        with:
          path: .pytest_cache/d/delegation
          key: delegation-${{ github.run_id }}-${{ github.run_attempt }}
