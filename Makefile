# The engines and tools that scripts/setup builds come first.
export PATH := $(CURDIR)/.tools/bin:$(PATH)

# The product has no cgo, and with one setting all targets share what has been compiled.
export CGO_ENABLED := 0

# As root, a test that would be skipped fails instead.
STRICT := $(if $(filter 0,$(shell id -u)),SANDBOX_TEST_STRICT=1)

# An emulated host is too slow to compile in, so its tests get their programs ready made.
PREBUILT := $(CURDIR)/.tools/prebuilt
KERNEL = $(or $(SANDBOX_KERNEL),$(wildcard $(CURDIR)/.tools/kernel/boot/vmlinuz-*))
WITH_PREBUILT = PATH="$(PREBUILT):$$PATH" SANDBOX_TEST_PREBUILT=$(PREBUILT) SANDBOX_TEST_STRICT=1
IN_VM := -exec $(CURDIR)/scripts/in-vm

.PHONY: test test-long test-race test-release test-full test-remote test-adapters test-tools test-containers test-hosts test-cgroup2 test-firecracker test-kubernetes test-power soak prebuilt lint cross api dist fuzz bench bench-check setup

# Each engine has the whole conformance suite in `make test`. Its further runs, without root and on an
# older runsc, have the groups that depend most on that; the others are here, with the command's slowest tests.
LONG := OlderReleaseRootless|Conformance(Rootless|OfAnOlderRelease)/^(Exec|Files|Images|Snapshots|Memory|Resources|Timeouts|Recovery|Pools|Workspace|Turns|Audit|SecondTerminal|LongShell|Brokers|Links)$$|OfAnOlderRelease/^Adoption$$|PackageManagers|AResumedSandboxServes|AKillDuringASave
# Those of the remote provider that `make test` leaves to `make test-remote`.
REMOTE := ConformanceOfGvisor|ConformanceOfRunc/^(Exec|Shell|Files|Limits|Images|Boundary|Machine|Lifecycle|Snapshots|Persistence|Memory|Resources|Timeouts|Recovery|Pools|Durability|Workspace|Turns|Audit|Builds|SecondTerminal|LongShell|Brokers)$$

# Vet is a part of lint.
test: setup
	$(STRICT) go test -vet=off -timeout 40m -skip '$(LONG)|$(REMOTE)' ./...
	@echo '*** Firecracker itself is tested by `make test-firecracker`. Where it cannot boot, the run above skipped it. ***'

test-long: setup
	$(STRICT) go test -vet=off -timeout 15m -run '$(LONG)' ./runc ./gvisor ./cmd/sandbox

# The engines' own processes are not instrumented, so one engine of each kind is enough.
RACED := ./test/core ./audit ./egress ./snapshot ./workspace ./interpreter ./server/... ./internal/... ./runc ./wasm
test-race: setup
	$(STRICT) CGO_ENABLED=1 go test -vet=off -race -timeout 15m -skip 'Rootless|Esbuild|OfficialSDKs|PauseAndFork' $(RACED)

# From outside the checkout, as a newcomer would.
test-release: setup
	scripts/setup release
	SANDBOX_TEST_STRICT=1 go test -vet=off -tags sandbox_release -count 1 -timeout 15m ./test/release

# The conformance suite at its full sizes: gigabytes, and hundreds of rounds.
test-full: setup
	$(STRICT) SANDBOX_TEST_FULL=1 go test -timeout 2h -p 1 -run 'Conformance$$|EventsAreNotHeldBack' ./...
	$(STRICT) SANDBOX_TEST_FULL=1 go test -timeout 1h -v ./examples/workbench

# Mostly it waits for the line.
test-remote: setup
	SANDBOX_TEST_STRICT=1 go test -vet=off -count 1 -timeout 1h -v -run '$(value RUN)' ./remote

# Each is a module of its own, with its framework to compile. So `make lint` gives them only the linters that need no types.
ADAPTERS := adapters/eino adapters/trpc adapters/examples
test-adapters: setup
	for module in $(ADAPTERS); do SANDBOX_TEST_STRICT=1 go -C $$module test -vet=off ./... || exit; done
	scripts/setup lint
	for module in $(ADAPTERS); do (cd $$module && golangci-lint run) || exit; done

# Real programs in the guest, and CPython's own tests against Podman.
test-tools: setup
	scripts/setup tools
	SANDBOX_TEST_STRICT=1 go test -vet=off -tags sandbox_tools -count 1 -timeout 2h -v -run '$(value RUN)' ./test/tools

# dockerd, Podman and testcontainers-go inside gVisor. `make test-firecracker` has the same inside a microVM.
test-containers:
	scripts/setup containers
	SANDBOX_TEST_STRICT=1 go test -vet=off -tags sandbox_containers -count 1 -timeout 30m -v -skip Firecracker -run '$(value RUN)' ./test/containers

# An emulated host whose process 1 is systemd: the shipped unit, a login, a reboot and AppArmor.
test-hosts: prebuilt
	scripts/setup hosts
	$(WITH_PREBUILT) go test -vet=off -tags sandbox_hosts -count 1 -timeout 1h -v ./test/hosts -inside '$(value RUN)'

test-cgroup2: prebuilt
	$(WITH_PREBUILT) go test $(IN_VM) -count 1 -timeout 15m -run 'TestConformance$$/(Limits|Lifecycle)|DiesWithItsOwner' ./gvisor ./runc ./cmd/sandbox

# It uses the firecracker and jailer on PATH: directly where KVM boots a guest, and otherwise in an emulated host.
# A build without seccomp filters will do.
test-firecracker: prebuilt
	scripts/setup containers
	@! $(WITH_PREBUILT) SANDBOX_STATE_DIR=$(CURDIR)/.tools/state sandbox doctor | grep 'because: \(firecracker\|jailer\) is not installed'
	export $(WITH_PREBUILT) SANDBOX_KERNEL=$(KERNEL) SANDBOX_TEST_FIRECRACKER=1 SANDBOX_FIRECRACKER_WITHOUT_SECCOMP=1; \
	if ! SANDBOX_STATE_DIR=$(CURDIR)/.tools/state sandbox doctor | grep '^firecracker.*ready'; then \
		echo '*** KVM does not boot a guest here, so the tests run in an emulated host ***'; \
		export SANDBOX_BOOT_TIMEOUT=10m; where='$(IN_VM)'; \
	fi; \
	go test $$where -count 1 -timeout 3h -v -p 1 -skip QEMU -run '$(value RUN)' ./firecracker ./auto && \
	go test $$where -count 1 -timeout 1h -v -p 1 -tags sandbox_firecracker -run 'TaggedEngine|^TestUser$$' ./examples/... ./sandboxtest ./interpreter ./server/... && \
	go test $$where -count 1 -timeout 1h -v -tags sandbox_containers -run Firecracker ./test/containers

# POWER_ENGINES and POWER_CUTS choose the engines and how often each loses its power; POWER_SEED picks the moments.
POWER_ENGINES := runc gvisor firecracker
POWER_CUTS := 20
POWER_SEED := 1
test-power: prebuilt
	$(WITH_PREBUILT) SANDBOX_KERNEL=$(KERNEL) go test -tags soak -count 1 -timeout 6h -v ./test/power \
		-engines '$(POWER_ENGINES)' -cuts $(POWER_CUTS) -seed $(POWER_SEED)

# A real one-node cluster, whose kubelet runs in an emulated host.
CLUSTER_EXAMPLES := ./examples/agentjob ./examples/projects ./examples/rebase
test-kubernetes: setup
	SANDBOX_TEST_STRICT=1 go test -exec $(CURDIR)/scripts/in-cluster -tags sandbox_kubernetes -count 1 -timeout 4h -v -p 1 -run '$(value RUN)' ./kubernetes $(CLUSTER_EXAMPLES)

# It counts processes, mounts and cgroups, so run it while the machine has no other sandboxes.
soak: setup
	SANDBOX_TEST_STRICT=1 go test -tags soak -count 1 -timeout 1h -v ./test/soak

prebuilt: setup
	go build -o $(PREBUILT)/ ./cmd/... ./provider/providertest/internal/... ./examples/quickstart/snoop ./sandboxtest/testdata/upper ./server/e2b/testdata/echo

CHECKERS := .tools/checkers
# The linter's cache is keyed by content but holds absolute paths, so two checkouts must not share one.
lint: export GOLANGCI_LINT_CACHE := $(CURDIR)/.tools/lint-cache
lint:
	scripts/setup lint
	go vet -tags soak,sandbox_kubernetes,sandbox_release,sandbox_tools,sandbox_containers,sandbox_hosts ./...
	golangci-lint run
	for module in $(ADAPTERS); do (cd $$module && golangci-lint run --fast-only) || exit; done
	go mod tidy -diff
	scripts/api check
	$(CHECKERS)/python/bin/mypy --strict --cache-dir /dev/null interpreter/kernel/python
	$(CHECKERS)/node_modules/.bin/tsc --allowJs --checkJs --noEmit --strict --target es2022 --module nodenext --lib es2022 \
		--skipLibCheck --typeRoots $(CHECKERS)/node_modules/@types --types node interpreter/kernel/javascript/*.js

# Without optimising, since only the compiler's verdict is wanted.
SYSTEMS := linux/arm64 darwin/arm64 windows/amd64
CROSSED := ./...
cross:
	for system in $(SYSTEMS); do \
		export GOOS=$${system%/*} GOARCH=$${system#*/}; \
		go build -gcflags='all=-N -l -dwarf=false' $$(go list $(CROSSED) | grep -v /examples/) || exit; \
	done

api:
	scripts/api record

dist:
	scripts/dist amd64 arm64

FUZZTIME := 10m
fuzz:
	scripts/fuzz $(FUZZTIME) '$(value RUN)'

BENCH := .
bench: setup
	scripts/setup peers
	SANDBOX_TEST_STRICT=1 go test -run '^$$' -bench '$(BENCH)' -benchtime 3s -timeout 4h ./test/bench -table $(CURDIR)/.tools/bench.json

# It shows only that they run.
bench-check: setup
	scripts/setup peers
	SANDBOX_TEST_STRICT=1 go test -run '^$$' -bench . -benchtime 1x -short -timeout 20m ./test/bench >.tools/bench-check.log || { cat .tools/bench-check.log; exit 1; }

setup:
	scripts/setup
