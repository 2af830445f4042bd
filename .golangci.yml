version: "2"
run:
  build-tags: [real, cluster, services]
linters:
  enable: [depguard, errorlint, misspell, nolintlint, unconvert, unparam, usetesting, wastedassign]
  settings:
    misspell:
      ignore-rules: [cancelled]
    staticcheck:
      dot-import-whitelist:
        - github.com/mmcloughlin/avo/build
        - github.com/mmcloughlin/avo/operand
    # Imports point one way: device, collective, runner, rank, job, cmd.
    depguard:
      rules:
        device:
          files: ["**/device/**"]
          deny:
            - {pkg: lockstep/collective, desc: a device knows no group}
            - {pkg: lockstep/runner, desc: a device knows no runner}
        below-rank:
          files: ["**/device/**", "**/collective/**", "**/runner/**", "**/internal/model/**", "**/internal/schedule/**", "!$test"]
          deny:
            - {pkg: lockstep/rank, desc: the loop drives these packages}
            - {pkg: lockstep/internal/staging, desc: it imports rank}
            - {pkg: lockstep/launcher, desc: only the command launches}
            - {pkg: lockstep/internal/job, desc: only the command runs a job}
        rank:
          files: ["**/rank/**"]
          deny:
            - {pkg: lockstep/runner/, desc: the loop knows no particular runner}
            - {pkg: lockstep/internal/, desc: the loop knows no particular source or model}
        back-ends:
          files: ["!**/cmd/**", "!$test"]
          deny:
            - {pkg: lockstep/device/cpu, desc: only the command picks a back end}
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt]
