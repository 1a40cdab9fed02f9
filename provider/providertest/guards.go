package providertest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/provider"
)

// guardCases check that a setting is obeyed or refused, whatever else happens to the sandbox.
var guardCases = slices.Concat(withPersistence(provider.Filesystem,
	newCase("ARevocationOutlastsARollbackOrAFork", revocationDuringCopy, provider.Egress),
	newCase("ARollbackKeepsTheDeadlineAndTheBudget", rollbackKeepsBounds, provider.Egress),
	newCase("ASecretIsFoundAfterItsSourceFails", failingSecretSource, provider.Egress),
	newCase("AResumeTakesAPrivilegeAway", resumeWithoutPrivileges,
		provider.NewPrivileges, provider.Users, provider.OCIImages),
	newCase("TokensStayOutOfEveryRun", maskedTokens),
), withPersistence(provider.Memory,
	newCase("ResumedProcessesKeepTheirMasks", maskedAfterMemoryResume, provider.Subprocesses),
))

// A hook holds a function to run once: set stores the function, and the next call of fire runs it.
type hook struct{ next atomic.Pointer[func()] }

func (h *hook) set(run func()) { h.next.Store(&run) }

func (h *hook) fire() {
	if run := h.next.Swap(nil); run != nil {
		(*run)()
	}
}

// openWithStartHook opens a manager that fires the hook when a sandbox has started, before the call that started the
// sandbox returns.
func (e *env) openWithStartHook() (*sandbox.Manager, *hook) {
	onStart := new(hook)
	m := e.openWith(e.T, sandbox.Config{StateDir: e.stateDir, OnEvent: func(event sandbox.Event) {
		if event.Kind == sandbox.EventStarted {
			onStart.fire()
		}
	}})
	return m, onStart
}

// revocationDuringCopy checks that a SetEgress during a fork or a rollback either binds the new sandbox or fails.
func revocationDuringCopy(e *env) {
	m, onStart := e.openWithStartHook()
	mock, _ := e.startEchoServer()
	both := egress.Policy{Allow: []string{"api.test", "cdn.test"}, Routes: mock.Routes()}
	one := egress.Policy{Allow: []string{"api.test"}, Routes: mock.Routes()}
	b := e.createIn(m, sandbox.Spec{Image: e.fetchImage(mock), Egress: both})

	onStart.set(func() { assert.NoError(e, b.SetEgress(e.ctx, one)) })
	forks, err := b.Fork(e.ctx, 1, sandbox.ForkOptions{})
	require.NoError(e, err)
	assert.Contains(e, e.wrap(forks[0]).output(fetch("https://cdn.test")), "403 ")

	id := b.snapshot(sandbox.SnapshotOptions{})
	revoked := make(chan error, 1)
	onStart.set(func() {
		go func() { revoked <- b.SetEgress(e.ctx, egress.Policy{}) }()
		brief, cancel := context.WithTimeout(e.ctx, 50*time.Millisecond)
		defer cancel()
		assert.ErrorIs(e, b.SetEgress(brief, egress.Policy{}), context.DeadlineExceeded)
	})
	sb, err := b.Rollback(e.ctx, id)
	require.NoError(e, err)
	assert.ErrorIs(e, <-revoked, sandbox.ErrClosed, "the successor did not get it")
	assert.Contains(e, e.wrap(sb).output(fetch("https://cdn.test")), "403 ", "it has the last policy that was accepted")
}

// rollbackKeepsBounds checks that a rollback renews neither the deadline nor the budget of bytes.
func rollbackKeepsBounds(e *env) {
	m, onStart := e.openWithStartHook()
	mock, _ := e.startEchoServer()
	policy := egress.Policy{Allow: []string{"api.test"}, Routes: mock.Routes(), MaxBytes: 50_000}
	b := e.createIn(m, sandbox.Spec{Image: e.fetchImage(mock), Egress: policy, Lifetime: 100 * time.Hour})
	id := b.snapshot(sandbox.SnapshotOptions{})
	upload := fetch("https://api.test")
	upload.Stdin = strings.NewReader(strings.Repeat("x", 2*int(policy.MaxBytes)))
	b.run(upload)

	var deadline time.Time
	onStart.set(func() {
		assert.NoError(e, b.SetLifetime(time.Hour))
		deadline = b.Info().Deadline
	})
	sb, err := b.Rollback(e.ctx, id)
	require.NoError(e, err)
	next := e.wrap(sb)
	assert.Equal(e, deadline, next.Info().Deadline)
	assert.ErrorIs(e, b.SetLifetime(time.Minute), sandbox.ErrClosed)
	assert.NotContains(e, string(next.run(fetch("https://api.test")).Stdout), "200 ", "its bytes are spent")

	require.NoError(e, next.SetLifetime(0))
	sb, err = next.Rollback(e.ctx, id)
	require.NoError(e, err)
	assert.Zero(e, e.wrap(sb).Info().Deadline)
}

// failingSecretSource checks that saves are still scanned for a secret after its source has rotated the value or
// failed.
func failingSecretSource(e *env) {
	var isDown, isRotating atomic.Bool
	var rotations atomic.Int32
	source := egress.Func(func(context.Context) (string, error) {
		switch {
		case isDown.Load():
			return "", errors.New("the vault is down")
		case isRotating.Load():
			return fmt.Sprint("dummy-rotated-", rotations.Add(1)), nil
		}
		return dummySecret, nil
	})
	policy := egress.Policy{Secrets: []egress.Secret{{Name: "KEY", For: []string{"api.test"}, Source: source}}}
	sb, err := e.manager.Create(e.ctx, e.withDefaults(sandbox.Spec{Persistence: sandbox.Filesystem, Egress: policy}))
	require.NoError(e, err)
	b := testSandbox{sb, e, sb.Files()}
	assertRefused := func(when string) {
		_, err := b.Snapshot(e.ctx, sandbox.SnapshotOptions{})
		assert.ErrorIs(e, err, sandbox.ErrSecret, when)
	}
	b.write("/w/work", "kept")
	b.write("/w/leak", dummySecret)
	assertRefused("at first")
	isRotating.Store(true)
	for range 10 {
		assertRefused("once the value has rotated")
	}
	isDown.Store(true)
	assertRefused("once the source fails")
	_, err = b.Fork(e.ctx, 1, sandbox.ForkOptions{})
	assert.ErrorIs(e, err, sandbox.ErrSecret)
	assert.ErrorIs(e, b.Pause(e.ctx), sandbox.ErrSecret)
	assert.ErrorIs(e, b.Close(), sandbox.ErrSecret)

	b = e.resume(e.manager, b.Info().Name, sandbox.Spec{Egress: policy})
	assert.Equal(e, []string{"work"}, b.listNames("/w"))
	b.write("/w/more", "kept too")
	assertRefused("while the source has never given a value")
	require.NoError(e, b.Close())
	assert.Equal(e, "kept too", e.resume(e.manager, b.Info().Name, sandbox.Spec{}).read("/w/more"))
}

// resumeWithoutPrivileges checks that Spec.Reset takes a privilege and a lifetime away for good.
func resumeWithoutPrivileges(e *env) {
	program := e.createDefault().read("/bin/guest")
	b := e.create(sandbox.Spec{
		Image:       e.imageWith(ocispec.ImageConfig{User: "app"}, layer{file("bin/guest", 0o4755, program)}),
		Persistence: e.caps.Persistence, Limits: e.smallLimits(), Lifetime: time.Hour, AllowNewPrivileges: true,
	})
	assert.Zero(e, b.outputInt(guest("euid")))
	require.NoError(e, b.Pause(e.ctx))

	name := b.Info().Name
	changes := sandbox.Spec{Reset: sandbox.ResetNewPrivileges | sandbox.ResetLifetime}
	if e.caps.Persistence == sandbox.Memory {
		_, err := e.manager.Resume(e.ctx, name, changes)
		require.ErrorIs(e, err, sandbox.ErrIncompatible, "its processes would keep the privilege")
		changes.FilesOnly = true
		changes.Persistence = sandbox.Filesystem
	}
	for _, spec := range []sandbox.Spec{changes, {}} {
		b = e.resume(e.manager, name, spec)
		assert.Equal(e, appID, b.outputInt(guest("euid")))
		assert.Zero(e, b.Info().Deadline)
		require.NoError(e, b.Close())
	}
}

// assertMasked checks that no record has any of the values, and that some have a mask.
func (b testSandbox) assertMasked(values ...string) {
	b.Helper()
	_, records := b.readLog(b.manager, b.Info().Log)
	text := fmt.Sprintf("%+v", records)
	assert.Contains(b, text, "[secret]")
	for _, value := range values {
		assert.NotContains(b, text, value)
	}
}

// maskedTokens checks that the values of secret-looking variables stay out of the audit log, also after a fork and a
// resume.
func maskedTokens(e *env) {
	const first, second, ofCommand = "dummy-first-token", "dummy-second-token", "dummy-command-token"
	variables := map[string]string{"API_TOKEN": first, "MODE": "plain-value"}
	b := e.create(sandbox.Spec{Persistence: sandbox.Filesystem, Env: variables})
	cmd := guest("echo", first, ofCommand, "plain-value")
	cmd.Env = map[string]string{"DB_PASSWORD": ofCommand}
	b.output(cmd)
	b.write("/tmp/"+first, "")
	assert.Equal(e, []string{"guest", "echo", "[secret]", "[secret]", "plain-value"}, b.records(audit.Command)[0].Args)

	forks, err := b.Fork(e.ctx, 1, sandbox.ForkOptions{})
	require.NoError(e, err)
	fork := e.wrap(forks[0])
	fork.output(guest("echo", first, ofCommand))
	fork.assertMasked(first, ofCommand)

	require.NoError(e, b.Pause(e.ctx))
	b = e.resume(e.manager, b.Info().Name, sandbox.Spec{Env: map[string]string{"API_TOKEN": second}})
	b.output(guest("echo", first, second))
	require.NoError(e, b.Close())
	b.assertMasked(first, second, ofCommand)

	if e.caps.Has(provider.OCIImages) && !e.caps.Remote { // the host never sees a remote image's variables
		const ofImage = "dummy-image-token"
		image := e.imageWith(ocispec.ImageConfig{Env: []string{"PATH=/bin", "NPM_TOKEN=" + ofImage}})
		b = e.create(sandbox.Spec{Image: image})
		b.output(guest("echo", ofImage))
		b.assertMasked(ofImage)
	}
}

// maskedAfterMemoryResume checks that the variables of a resumed process are still masked in the audit log.
func maskedAfterMemoryResume(e *env) {
	const token = "dummy-remembered-token"
	b := e.create(sandbox.Spec{Persistence: sandbox.Memory, Limits: e.smallLimits()})
	cmd := shell(`echo start; until [ -e /tmp/go ]; do sleep 0.1; done; exec guest hang sleep "$API_TOKEN"`)
	cmd.Env = map[string]string{"API_TOKEN": token}
	b.startAndAwait(cmd)
	require.NoError(e, b.Pause(e.ctx))

	b = e.resume(e.manager, b.Info().Name, sandbox.Spec{Env: map[string]string{"NEW": "value"}, Dir: "/tmp"})
	assert.Equal(e, "value /tmp", b.output(shell(`echo $NEW $(pwd)`)), "new commands have the new settings")
	b.write("/tmp/go", "")
	e.eventually("the resumed shell's program is recorded", func() bool {
		isIt := func(r audit.Record) bool { return slices.Contains(r.Args, "hang") }
		return slices.ContainsFunc(b.records(audit.Process), isIt)
	})
	b.assertMasked(token)
}
