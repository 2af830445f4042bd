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
    # Imports point down the rows of docs/dev/architecture.md. Each rule lists what its folder may take from this module.
    depguard:
      rules:
        job:
          files: ["${base-path}/job/**", "!$test", "!**/*test/**"]
          list-mode: lax
          deny: [{pkg: lockstep/, desc: imports point down}]
          allow: [lockstep/job, lockstep/source, lockstep/observe, lockstep/rank, lockstep/launcher, lockstep/runner, lockstep/model, lockstep/text, lockstep/collective, lockstep/nccl, lockstep/device, lockstep/internal]
        service:
          files: ["${base-path}/service/**", "!$test", "!**/*test/**"]
          list-mode: lax
          deny: [{pkg: lockstep/, desc: imports point down}]
          allow: [lockstep/service, lockstep/source, lockstep/observe, lockstep/rank, lockstep/launcher, lockstep/runner, lockstep/model, lockstep/text, lockstep/collective, lockstep/nccl, lockstep/device, lockstep/internal]
        source:
          files: ["${base-path}/source/**", "!$test", "!**/*test/**"]
          list-mode: lax
          deny: [{pkg: lockstep/, desc: imports point down}]
          allow: [lockstep/source, lockstep/rank, lockstep/launcher, lockstep/runner, lockstep/model, lockstep/text, lockstep/collective, lockstep/nccl, lockstep/device, lockstep/internal]
        observe:
          files: ["${base-path}/observe/**", "!$test", "!**/*test/**"]
          list-mode: lax
          deny: [{pkg: lockstep/, desc: imports point down}]
          allow: [lockstep/observe, lockstep/rank, lockstep/launcher, lockstep/runner, lockstep/model, lockstep/text, lockstep/collective, lockstep/nccl, lockstep/device, lockstep/internal]
        rank:
          files: ["${base-path}/rank/**", "!$test", "!**/*test/**"]
          list-mode: lax
          deny: [{pkg: lockstep/, desc: imports point down}]
          allow: [lockstep/rank, lockstep/runner, lockstep/model, lockstep/text, lockstep/collective, lockstep/nccl, lockstep/device, lockstep/internal]
        launcher:
          files: ["${base-path}/launcher/**", "!$test", "!**/*test/**"]
          list-mode: lax
          deny: [{pkg: lockstep/, desc: imports point down}]
          allow: [lockstep/launcher, lockstep/rank, lockstep/runner, lockstep/model, lockstep/text, lockstep/collective, lockstep/nccl, lockstep/device, lockstep/internal]
        runner:
          files: ["${base-path}/runner/**", "!$test", "!**/*test/**"]
          list-mode: lax
          deny: [{pkg: lockstep/, desc: imports point down}]
          allow: [lockstep/runner, lockstep/model, lockstep/text, lockstep/collective, lockstep/nccl, lockstep/device, lockstep/internal]
        model:
          files: ["${base-path}/model/**", "!$test", "!**/*test/**"]
          list-mode: lax
          deny: [{pkg: lockstep/, desc: imports point down}]
          allow: [lockstep/model, lockstep/text, lockstep/collective, lockstep/nccl, lockstep/device, lockstep/internal]
        text:
          files: ["${base-path}/text/**", "!$test", "!**/*test/**"]
          list-mode: lax
          deny: [{pkg: lockstep/, desc: imports point down}]
          # The one import that points up: openai refuses a request with a runner.Failure.
          allow: [lockstep/text, lockstep/device, lockstep/internal, lockstep/runner$]
        collective:
          files: ["${base-path}/collective/**", "!$test", "!**/*test/**"]
          list-mode: lax
          deny: [{pkg: lockstep/, desc: imports point down}]
          allow: [lockstep/collective, lockstep/device, lockstep/internal]
        nccl:
          files: ["${base-path}/nccl/**", "!$test", "!**/*test/**"]
          list-mode: lax
          deny: [{pkg: lockstep/, desc: imports point down}]
          allow: [lockstep/nccl, lockstep/collective, lockstep/device, lockstep/internal]
        device:
          files: ["${base-path}/device/**", "!$test", "!**/*test/**"]
          list-mode: lax
          deny: [{pkg: lockstep/, desc: imports point down}]
          allow: [lockstep/device, lockstep/internal]
        internal:
          files: ["${base-path}/internal/**", "!$test", "!**/*test/**"]
          list-mode: lax
          deny: [{pkg: lockstep/, desc: imports point down}]
          allow: [lockstep/internal]
        loop:
          files: ["${base-path}/rank/**"]
          deny: [{pkg: lockstep/runner/, desc: the loop knows no particular runner}, {pkg: lockstep/model, desc: the loop knows no model}]
        back-ends:
          files: ["!**/cmd/**", "!$test"]
          deny:
            - {pkg: lockstep/device/cpu, desc: only the command picks a back end}
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt]
