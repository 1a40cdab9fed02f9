version: "2"

run:
  build-tags: [soak, sandbox_kubernetes, sandbox_release, sandbox_tools, sandbox_containers, sandbox_hosts]

linters:
  enable:
    - bodyclose
    - copyloopvar
    - errorlint
    - gocritic
    - intrange
    - lll
    - misspell
    - modernize
    - nilerr
    - nolintlint
    - revive
    - unconvert
    - usetesting
  settings:
    lll:
      line-length: 120
    nolintlint:
      require-explanation: true
      require-specific: true
    usetesting:
      os-mkdir-temp: false
  exclusions:
    presets:
      - std-error-handling
    rules:
      # What these close has been read, or has failed already.
      - linters: [errcheck]
        text: "Close"
      # A test's data may be one long literal.
      - linters: [lll]
        path: _test\.go

formatters:
  enable:
    - gofmt
    - goimports
  settings:
    goimports:
      local-prefixes:
        - github.com/sandbox/sandbox

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
