package providertest

import (
	"context"
	"fmt"
	"io/fs"
	"net/http"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/snapshot"
)

var timeoutCases = append(withPersistence(provider.Filesystem,
	newCase("AnIdleSandboxIsSavedFirst", savedWhenIdle),
	newCase("OneThatCannotBeSavedIsHeld", heldUnsaved),
	newCase("AHeldOneIsCutOffAndStill", heldIsFrozen, provider.Egress, provider.Subprocesses),
), withPersistence(provider.Memory,
	newCase("AMemorySnapshotKeepsACommandsTimeout", timeoutInMemory),
)...)

// eventLog keeps a manager's events.
type eventLog struct {
	mu     sync.Mutex // guards events
	events []sandbox.Event
}

func (l *eventLog) add(event sandbox.Event) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.events = append(l.events, event)
}

// ofKind returns the events of one kind so far.
func (l *eventLog) ofKind(kind sandbox.EventKind) (events []sandbox.Event) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, event := range l.events {
		if event.Kind == kind {
			events = append(events, event)
		}
	}
	return events
}

// awaitEvent waits for an event of one kind, and returns the first.
func (e *env) awaitEvent(l *eventLog, kind sandbox.EventKind) sandbox.Event {
	e.Helper()
	e.eventually("there is an event: "+string(kind), func() bool { return len(l.ofKind(kind)) > 0 })
	return l.ofKind(kind)[0]
}

// savedWhenIdle checks that a call in progress holds off the idle timeout, and that an idle sandbox is saved before
// it ends.
func savedWhenIdle(e *env) {
	b := e.create(sandbox.Spec{Persistence: sandbox.Filesystem, IdleTimeout: 500 * time.Millisecond})
	// The Wait below lasts longer than the idle timeout, and keeps the sandbox alive for the other calls.
	p, err := b.Start(e.ctx, guest("hang", "sleep"))
	require.NoError(e, err)
	waiting, stop := context.WithCancel(e.ctx)
	go p.Wait(waiting) //nolint:errcheck // stop cancels the wait
	time.Sleep(time.Second)
	b.output(guest("mkdir", "/tmp/many"))
	b.output(guest("many", "/tmp/many", fmt.Sprint(e.scaled(100, 1000))))
	want := b.describe("/tmp/many")
	stop()

	<-b.Done()
	assert.ErrorIs(e, b.Err(), sandbox.ErrExpired)
	assert.ErrorContains(e, b.Err(), "idle")
	assert.Equal(e, want, e.resume(e.manager, b.Info().Name, sandbox.Spec{IdleTimeout: time.Hour}).describe("/tmp/many"))
}

// createUnsavable creates a sandbox whose files are larger than its store accepts. It also returns the sandbox's
// manager, and that manager's events.
func (e *env) createUnsavable(spec sandbox.Spec, grace time.Duration) (testSandbox, *sandbox.Manager, *eventLog) {
	events := new(eventLog)
	m := e.openWith(e.T, sandbox.Config{
		StateDir:     testenv.TempDir(e),
		Snapshots:    snapshot.Options{MaxSize: mebibyte},
		UnsavedGrace: grace,
		OnEvent:      events.add,
	})
	spec.Persistence = sandbox.Filesystem
	spec.Limits = e.smallLimits()
	sb, err := m.Create(e.ctx, e.withDefaults(spec))
	require.NoError(e, err)
	b := testSandbox{sb, e, sb.Files()}
	b.write("/w/large", strings.Repeat("x", 2*mebibyte))
	b.write("/w/work", "wanted")
	return b, m, events
}

// heldUnsaved checks that an expired sandbox that cannot be saved stays readable for UnsavedGrace, and that its
// files are kept afterwards.
func heldUnsaved(e *env) {
	b, _, events := e.createUnsavable(sandbox.Spec{}, time.Hour)
	require.NoError(e, b.SetLifetime(time.Nanosecond))
	held := e.awaitEvent(events, sandbox.EventHeld)
	assert.ErrorIs(e, held.Err, sandbox.ErrNotSaved)
	assert.ErrorIs(e, held.Err, sandbox.ErrLimit)
	assert.Equal(e, sandbox.Held, held.Sandbox.State)
	require.NoError(e, b.Err())
	for _, err := range []error{b.execError(guest("echo")), b.files.Remove(e.ctx, "/w/large"), b.SetLifetime(time.Hour)} {
		assert.ErrorIs(e, err, sandbox.ErrExpired)
	}
	assert.Equal(e, "wanted", b.read("/w/work"))
	b.snapshot(sandbox.SnapshotOptions{Dir: "/w", Exclude: []string{"large"}})
	assert.ErrorIs(e, b.Close(), sandbox.ErrNotSaved)

	b, m, events := e.createUnsavable(sandbox.Spec{}, 100*time.Millisecond)
	require.NoError(e, b.SetLifetime(time.Nanosecond))
	ended := e.awaitEvent(events, sandbox.EventEnded)
	assert.ErrorIs(e, ended.Err, sandbox.ErrExpired)
	assert.ErrorIs(e, ended.Err, sandbox.ErrNotSaved)
	list, err := m.List(e.ctx, nil)
	require.NoError(e, err)
	require.Len(e, list, 1)
	var kept int64
	require.NoError(e, filepath.Walk(list[0].Unsaved, func(_ string, info fs.FileInfo, err error) error {
		if err == nil {
			kept += info.Size()
		}
		return nil
	}))
	assert.Greater(e, kept, int64(2*mebibyte))
	<-b.Done()
	require.NoError(e, m.Remove(e.ctx, list[0].Name))
	assert.NoDirExists(e, list[0].Unsaved)
}

// heldIsFrozen checks that a held sandbox has no egress, and that its processes do not run.
func heldIsFrozen(e *env) {
	hungUp := make(chan struct{})
	stream := egress.Route{Host: "stream.test:80", Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(w, "start")
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
		close(hungUp)
	})}
	policy := egress.Policy{Allow: []string{"stream.test"}, Routes: []egress.Route{stream}}
	b, _, events := e.createUnsavable(sandbox.Spec{Egress: policy}, time.Hour)
	talk := guest("talk", "stream.test:80")
	talk.Stdin = strings.NewReader("GET / HTTP/1.1\r\nHost: stream.test\r\n\r\n")
	talk.OpenStdin = true
	b.startAndAwait(talk)
	b.startAndAwait(shell("echo start; while :; do echo x >>/count; sleep 0.01; done"))

	require.NoError(e, b.SetLifetime(time.Nanosecond))
	e.awaitEvent(events, sandbox.EventHeld)
	<-hungUp
	assert.ErrorIs(e, b.SetEgress(e.ctx, policy), sandbox.ErrExpired)
	count := b.read("/count")
	assert.Error(e, b.Pause(e.ctx))
	time.Sleep(200 * time.Millisecond)
	assert.Equal(e, count, b.read("/count"))
	assert.ErrorIs(e, b.Close(), sandbox.ErrNotSaved)
}
