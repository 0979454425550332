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
    env:
      BASELINE: delegation-baseline.json
    steps:
      - uses: actions/checkout@v6
        with:
          # With the commit before, to show what this one changes in the baseline.
          fetch-depth: 2
      # pytest can stop before it loads the plugin. No earlier run's report may be left then.
      - run: rm -rf reports
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - run: pip install -r requirements.txt pytest-xdist

      - uses: actions/cache/restore@v5
        with:
          path: .pytest_cache/d/delegation
          key: delegation-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: delegation-

      - name: Check delegation
        run: >-
          pytest -n auto --delegation-baseline="$BASELINE"
          --delegation-report --junitxml=reports/junit.xml
          --delegation-markdown=reports/delegation.md
          --delegation-html=reports/delegation.html

      - name: Keep files for the cases that failed
        if: ${{ failure() && hashFiles('reports/junit.xml') != '' }}
        continue-on-error: true
        run: >-
          pytest -n auto --delegation-baseline="$BASELINE"
          --lf --last-failed-no-failures=none --delegation-artifacts=reports/cases

      - name: Show the summary
        if: ${{ always() && hashFiles('reports/delegation.md') != '' }}
        run: cat reports/delegation.md >> "$GITHUB_STEP_SUMMARY"
      - name: Show what changed in the baseline
        if: ${{ always() }}
        # It only informs: a regression that was recorded is for the reviewer to accept.
        run: |
          if ! git diff --quiet HEAD^ -- "$BASELINE" && git show "HEAD^:./$BASELINE" > "$RUNNER_TEMP/old.json"; then
            pytest-delegation diff "$RUNNER_TEMP/old.json" "$BASELINE" --markdown=- >> "$GITHUB_STEP_SUMMARY" || true
          fi
      - uses: actions/upload-artifact@v7
        if: ${{ always() }}
        with:
          name: delegation
          path: reports
      # Saved after a failure too: the findings of a red run are as good as any.
      - uses: actions/cache/save@v5
        if: ${{ always() }}
        with:
          path: .pytest_cache/d/delegation
          key: delegation-${{ github.run_id }}-${{ github.run_attempt }}
