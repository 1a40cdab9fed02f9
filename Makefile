# The engines and tools that scripts/setup builds come first.
export PATH := $(CURDIR)/.tools/bin:$(PATH)

# As root, a test that would be skipped fails instead.
STRICT := $(if $(filter 0,$(shell id -u)),SANDBOX_TEST_STRICT=1)

# An emulated host is too slow to compile in, so its tests get their programs ready made.
PREBUILT := $(CURDIR)/.tools/prebuilt
KERNEL = $(or $(SANDBOX_KERNEL),$(wildcard $(CURDIR)/.tools/kernel/boot/vmlinuz-*))
WITH_PREBUILT = PATH="$(PREBUILT):$$PATH" SANDBOX_TEST_PREBUILT=$(PREBUILT) SANDBOX_TEST_STRICT=1
IN_VM := -exec $(CURDIR)/scripts/in-vm

.PHONY: test test-race test-full test-cgroup2 test-firecracker soak prebuilt lint cross bench setup

test: setup
	$(STRICT) go test -timeout 15m ./...
	@echo '*** Firecracker itself is tested by `make test-firecracker`. Where it cannot boot, the run above skipped it. ***'

# The engines' own processes are not instrumented, so one engine of each kind is enough.
test-race: setup
	$(STRICT) go test -race -timeout 15m -skip 'Rootless|Esbuild' . ./egress ./snapshot ./internal/... ./runc ./wasm

# The conformance suite at its full sizes: gigabytes, and hundreds of rounds.
test-full: setup
	$(STRICT) SANDBOX_TEST_FULL=1 go test -timeout 2h -p 1 -run 'Conformance$$|EventsAreNotHeldBack' ./...

test-cgroup2: prebuilt
	$(WITH_PREBUILT) go test $(IN_VM) -count 1 -timeout 15m -run 'TestConformance$$/(Limits|Lifecycle)|DiesWithItsOwner' \
		./runc ./gvisor ./cmd/sandbox

# It uses the firecracker and jailer on PATH: directly where KVM boots a guest, and otherwise in an emulated host.
test-firecracker: prebuilt
	@command -v firecracker && command -v jailer || { echo '*** firecracker and jailer must be on PATH ***'; exit 1; }
	export $(WITH_PREBUILT) SANDBOX_KERNEL=$(KERNEL) SANDBOX_TEST_FIRECRACKER=1; \
	if ! SANDBOX_STATE_DIR=$(CURDIR)/.tools/state sandbox doctor | grep '^firecracker.*ready'; then \
		echo '*** KVM does not boot a guest here, so the tests run in an emulated host ***'; \
		export SANDBOX_BOOT_TIMEOUT=3m; where='$(IN_VM)'; \
	fi; \
	go test $$where -count 1 -timeout 3h -v -p 1 -skip QEMU -run '$(RUN)' ./firecracker ./auto && \
	go test $$where -count 1 -timeout 1h -v -p 1 -tags sandbox_firecracker -run 'TaggedEngine|^TestUser$$' ./examples/... ./sandboxtest

# It counts processes, mounts and cgroups, so run it while the machine has no other sandboxes.
soak: setup
	SANDBOX_TEST_STRICT=1 go test -tags soak -count 1 -timeout 1h -v ./soak

prebuilt: setup
	CGO_ENABLED=0 go build -o $(PREBUILT)/ ./cmd/... ./provider/providertest/internal/... ./examples/quickstart/snoop ./sandboxtest/testdata/upper

lint:
	scripts/setup lint
	go vet -tags soak ./...
	golangci-lint run
	go mod tidy -diff

cross:
	CGO_ENABLED=0 GOOS=linux GOARCH=arm64 go build ./...
	CGO_ENABLED=0 GOOS=darwin GOARCH=arm64 go build ./...
	CGO_ENABLED=0 GOOS=windows GOARCH=amd64 go build ./...

bench: setup
	scripts/setup restic
	go test -run '^$$' -bench . -benchtime 5s ./bench

setup:
	scripts/setup
