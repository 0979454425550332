delegation:
  image: python:3.11
  timeout: 30m
  variables:
    PIP_CACHE_DIR: $CI_PROJECT_DIR/.cache/pip
  cache:
    key: delegation
    when: always
    paths:
      - .cache/pip
      - .pytest_cache/d/delegation
  script:
    # pytest can stop before it loads the plugin. No earlier run's report may be left then.
    - rm -rf reports
    - pip install -r requirements.txt pytest-xdist
    - >-
      pytest -n auto --delegation-baseline=delegation-baseline.json
      --delegation-report --junitxml=reports/junit.xml
      --delegation-html=reports/delegation.html
  artifacts:
    when: always
    expose_as: Delegation report
    paths:
      - reports/delegation.html
    reports:
      junit: reports/junit.xml
