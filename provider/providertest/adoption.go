package providertest

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
)

var adoptionCases = withPersistence(provider.Filesystem,
	newCase("ADetachedSandboxGoesOnUnderItsAdopter", detachAndAdopt, provider.Outlive, provider.Terminals),
	newCase("SoDoesOneWhoseOwnerWasKilled", adoptAfterCrash, provider.Outlive),
	newCase("NoOutputIsLostHoweverMuchThereIs", outputWaitsForAdopter, provider.Outlive),
	newCase("WithNoOwnerThereIsNoNetwork", unownedHasNoNetwork, provider.Outlive, provider.Egress),
	newCase("LimitsAndTimeoutsHoldWithNoOwner", unownedIsLimited, provider.Outlive, provider.MemoryLimit),
	newCase("ItEndsInTimeAndKeepsItsFiles", unownedExpires, provider.Outlive),
	newCase("TheTimeDoesNotRunUnderAnAdopter", adoptedOutlastsTerms, provider.Outlive),
	newCase("OneAdopterWinsAndAnotherCanWait", adoptersRace, provider.Outlive),
	newCase("AnAdopterThatDoesNotFitLeavesItRunning", adopterDoesNotFit, provider.Outlive),
	newCase("AnAdoptedSandboxDoesAllThatAnyDoes", adoptedIsOrdinary, provider.Outlive),
	newCase("ACommandsSecretStaysOutOfSavesAndTheLog", adoptedSecret, provider.Outlive),
)

// outliving returns spec with a name, and with more time to outlive its owner than any case takes.
func (e *env) outliving(name string, spec sandbox.Spec) sandbox.Spec {
	spec.Name = name
	spec.Persistence = max(spec.Persistence, sandbox.Filesystem)
	spec.Outlive = cmp.Or(spec.Outlive, 10*maxWait)
	spec.Limits.Memory = cmp.Or(spec.Limits.Memory, e.smallLimits().Memory)
	return spec
}

// detach leaves the sandbox running, and has the case stop it if nobody adopts it.
func (b testSandbox) detach() {
	b.Helper()
	require.NoError(b, b.Detach(b.ctx))
	b.Cleanup(func() { assert.NoError(b, b.manager.Stop(context.Background(), b.Info().Name)) })
}

// adoptedOutlastsTerms checks that the last owner's time to outlive means nothing once the sandbox has the next.
func adoptedOutlastsTerms(e *env) {
	outlive := 5 * time.Second
	if e.caps.Remote || e.Provider.Isolation() == sandbox.MicroVM { // which may be emulated, and slow to adopt
		outlive = 30 * time.Second
	}
	b := e.create(e.outliving("outlasts", sandbox.Spec{Outlive: outlive}))
	cat := guest("cat")
	cat.Stdin, cat.OpenStdin = strings.NewReader("start"), true
	p, _ := b.startAndAwait(cat)
	b = b.handOver(sandbox.Spec{})
	time.Sleep(outlive + outlive/4)

	b = b.handOver(sandbox.Spec{})
	p, err := b.Attach(e.ctx, p.ID(), sandbox.AttachOptions{})
	require.NoError(e, err)
	require.NoError(e, p.Input(e.ctx, []byte(" and end")))
	require.NoError(e, p.CloseInput(e.ctx))
	assert.Equal(e, "start and end", string(b.wait(p).Stdout))
}

// handOver detaches the sandbox, and adopts it with changes.
func (b testSandbox) handOver(changes sandbox.Spec) testSandbox {
	b.Helper()
	b.detach()
	next := b.resume(b.manager, b.Info().Name, changes)
	require.Equal(b, b.Info().ID, next.Info().ID, "it is the same run")
	return next
}

// stateOf returns the state in which m lists a name.
func (e *env) stateOf(m *sandbox.Manager, name string) sandbox.State {
	all, err := m.List(e.ctx, nil)
	require.NoError(e, err)
	for _, l := range all {
		if l.Name == name {
			return l.State
		}
	}
	return ""
}

// story lists the starts, gaps and ends in a log, which must verify.
func (e *env) story(m *sandbox.Manager, log string) (steps []string) {
	e.Helper()
	_, records := e.readLog(m, log)
	for _, r := range records {
		if r.Kind == audit.Start || r.Kind == audit.End || r.Kind == audit.Gap && r.Op != audit.Unobserved {
			steps = append(steps, strings.TrimSpace(string(r.Kind)+" "+r.Op))
		}
	}
	return steps
}

// detachAndAdopt checks that a server, a shell on a terminal, the deadline and the log go on through two adoptions.
func detachAndAdopt(e *env) {
	volume := []sandbox.Mount{{Path: "/v", Volume: "handed"}}
	spec := e.outliving("handed", sandbox.Spec{Mounts: volume, Lifetime: 100 * time.Hour})
	first := e.create(spec)
	first.startTally(0)
	before := first.askTally()
	terminal := sandbox.Cmd{Args: []string{"sh"}, OpenStdin: true, Terminal: &sandbox.WindowSize{Rows: 24, Cols: 80}}
	terminal.Stdout = io.Discard
	sh, err := first.Start(e.ctx, terminal)
	require.NoError(e, err)
	require.NoError(e, sh.Input(e.ctx, []byte("x=4\n")))

	first.detach()
	_, err = sh.Wait(e.ctx)
	assert.ErrorIs(e, err, sandbox.ErrDetached)
	assert.ErrorIs(e, first.execError(guest("echo")), sandbox.ErrClosed)
	other := e.open(e.T, e.stateDir)
	assert.Equal(e, sandbox.Detached, e.stateOf(other, "handed"), "an Open leaves it running")
	assert.ErrorIs(e, other.Remove(e.ctx, "handed"), sandbox.ErrInUse)
	assert.ErrorIs(e, e.tryCreate(sandbox.Spec{Mounts: volume}), sandbox.ErrInUse)
	_, err = other.Connect(e.ctx, "handed")
	assert.ErrorIs(e, err, sandbox.ErrNotRunning)

	b := e.resume(other, "handed", e.withDefaults(spec)).handOver(sandbox.Spec{Env: map[string]string{"NEW": "value"}})
	assert.Equal(e, first.Info().ID, b.Info().ID)
	assert.True(e, first.Info().Deadline.Equal(b.Info().Deadline))
	after := b.askTally()
	assert.Equal(e, []int{before.pid, before.count + 1}, []int{after.pid, after.count})
	assert.Equal(e, "value", b.output(shell("echo $NEW | tee /v/file")))
	sh, out := b.attach(sh.ID(), sh.Offset())
	require.NoError(e, sh.Input(e.ctx, []byte("echo $((x * 111)); exit 7\n")))
	assert.Equal(e, 7, b.wait(sh).ExitCode)
	assert.Contains(e, out.String(), "444")

	require.NoError(e, b.Close())
	adoption := []string{"end", "gap unowned", "start adopt"}
	want := slices.Concat([]string{"start create"}, adoption, adoption, []string{"end"})
	assert.Equal(e, want, e.story(e.manager, b.Info().Log))
	assert.Equal(e, "value\n", e.create(sandbox.Spec{Mounts: volume}).read("/v/file"))
	assert.Empty(e, testenv.HostLeftovers(b.Info().ID))
}

// ownOutliving is the part of a killed owner in adoptAfterCrash. It is frozen, for a snapshot, much of the time.
func (e *env) ownOutliving(limits sandbox.Limits) {
	b := e.create(e.outliving("orphan", sandbox.Spec{Limits: limits}))
	b.startTally(0)
	b.askTally()
	fmt.Println(ownerReady)
	for {
		b.snapshotDir("/tmp")
	}
}

func adoptAfterCrash(e *env) {
	e = e.withOwnManager(sandbox.Config{})
	e.killOwner(ownerConfig{StateDir: e.stateDir, Outlives: true})
	b := e.resume(e.open(e.T, e.stateDir), "orphan", sandbox.Spec{})
	assert.Equal(e, 2, b.askTally().count)
	b.write("/file", "written under the adopter")
	require.NoError(e, b.Close())
	assert.Equal(e, []string{"start create", "gap crash", "gap unowned", "start adopt", "end"},
		e.story(e.manager, b.Info().Log))
	assert.Equal(e, "written under the adopter", e.resume(e.manager, "orphan", sandbox.Spec{}).read("/file"))
}

// outputWaitsForAdopter checks that a command which writes far more than is kept waits for its next reader.
func outputWaitsForAdopter(e *env) {
	const lines = 1_000_000
	b := e.create(e.outliving("talkative", sandbox.Spec{}))
	out := new(syncBuffer)
	slowly := writerFunc(func(p []byte) (int, error) {
		time.Sleep(time.Millisecond)
		return out.Write(p)
	})
	p, err := b.Start(e.ctx, sandbox.Cmd{Args: []string{"seq", strconv.Itoa(lines)}, Stdout: slowly})
	require.NoError(e, err)
	for range 3 {
		seen := p.Offset()
		e.eventually("there is more output", func() bool { return p.Offset() > seen })
		b.detach()
		if _, err := p.Wait(e.ctx); err == nil {
			break
		}
		time.Sleep(100 * time.Millisecond)
		b = e.resume(e.manager, "talkative", sandbox.Spec{})
		p, err = b.Attach(e.ctx, p.ID(), sandbox.AttachOptions{Stdout: slowly, Offset: p.Offset()})
		require.NoError(e, err)
	}
	b.wait(p)
	var want strings.Builder
	for i := range lines {
		fmt.Fprintln(&want, i+1)
	}
	assert.True(e, want.String() == out.String(), "%d bytes came, and %d were written", len(out.String()), want.Len())
}

// unownedHasNoNetwork checks that requests stop with the owner, and that an old placeholder works under the adopter.
func unownedHasNoNetwork(e *env) {
	mock, requests := e.startEchoServer()
	policy := egress.Policy{Allow: []string{"api.test"}, Routes: mock.Routes(), Secrets: secretFor("api.test")}
	b := e.create(e.outliving("offline", sandbox.Spec{Image: e.fetchImage(mock), Egress: policy}))
	b.startAndAwait(shell(`echo start; while :; do fetch https://api.test Authorization '$KEY'; sleep 0.05; done`))
	count := func() int { return strings.Count(requests.String(), "api.test "+dummySecret) }
	e.eventually("a request comes", func() bool { return count() > 0 })

	b.detach()
	time.Sleep(100 * time.Millisecond) // for a request that had left the gateway
	before := requests.String()
	time.Sleep(500 * time.Millisecond)
	b = e.resume(e.manager, "offline", sandbox.Spec{})
	assert.Contains(e, b.output(fetch("https://api.test")), "403 ", "the policy is the adopter's")
	assert.Equal(e, before, requests.String())

	sofar := count()
	b.handOver(sandbox.Spec{Egress: policy})
	e.eventually("the old process uses its placeholder again", func() bool { return count() > sofar })
}

func unownedIsLimited(e *env) {
	b := e.create(e.outliving("limited", sandbox.Spec{Limits: sandbox.Limits{Memory: 256 << 20}}))
	greedy, _ := b.startAndAwait(shell("echo start; sleep 1; exec guest alloc 1024"))
	// If its timeout waited for an adopter, the command would write the file.
	late := shell("sleep 3; echo >/late; sleep 1000")
	late.Timeout = time.Second
	slow, err := b.Start(e.ctx, late)
	require.NoError(e, err)
	b.detach()
	time.Sleep(4 * time.Second)

	b = e.resume(e.manager, "limited", sandbox.Spec{})
	if p, err := b.Attach(e.ctx, greedy.ID(), sandbox.AttachOptions{}); err == nil { // a slow host has seen the exit
		assert.Equal(e, sandbox.SIGKILL, b.wait(p).Signal)
	}
	if p, err := b.Attach(e.ctx, slow.ID(), sandbox.AttachOptions{}); err == nil {
		assert.True(e, b.wait(p).TimedOut)
	}
	assert.NotContains(e, b.listNames("/"), "late")
	assert.True(e, b.run(guest("alloc", "1024")).OutOfMemory, "and under the adopter")
}

// unownedExpires checks both ends of the terms: the time with no owner, and the lifetime.
func unownedExpires(e *env) {
	for _, outlive := range []time.Duration{300 * time.Millisecond, 0} {
		name := fmt.Sprint("expires-", outlive.Milliseconds())
		b := e.create(e.outliving(name, sandbox.Spec{Outlive: outlive}))
		b.output(guest("write", "/file", "unsaved"))
		b.startAndAwait(guest("hang", "sleep"))
		if outlive == 0 {
			require.NoError(e, b.SetLifetime(2*time.Second))
		}
		b.detach()
		e.eventually("it ends", func() bool { return e.stateOf(e.manager, name) != sandbox.Detached })
		if !e.caps.Remote {
			e.eventually("its processes end", func() bool { return testenv.ProcessesOf(b.Info().ID) == nil })
		}

		next := e.resume(e.manager, name, sandbox.Spec{})
		assert.Equal(e, "unsaved", next.read("/file"))
		assert.Empty(e, next.processes())
		assert.Empty(e, next.Info().Losses)
		assert.Equal(e, []string{"start create", "end", "gap unowned", "end", "start resume"},
			e.story(e.manager, b.Info().Log))
	}
}

func adoptersRace(e *env) {
	b := e.create(e.outliving("wanted", sandbox.Spec{}))
	id := b.Info().ID
	managers := []*sandbox.Manager{e.open(e.T, e.stateDir), e.open(e.T, e.stateDir), e.manager}
	for range e.scaled(3, 30) {
		b.detach()
		winners := make(chan sandbox.Sandbox, len(managers))
		var racing sync.WaitGroup
		for _, m := range managers {
			racing.Go(func() {
				sb, err := m.Resume(e.ctx, "wanted", sandbox.Spec{})
				if err == nil {
					winners <- sb
				} else {
					assert.ErrorIs(e, err, sandbox.ErrInUse)
				}
			})
		}
		racing.Wait()
		require.Len(e, winners, 1)
		b = e.wrap(<-winners)
		assert.Equal(e, id, b.Info().ID)
	}

	old := e.open(e.T, e.stateDir)
	b.detach()
	e.resume(old, "wanted", sandbox.Spec{})
	short := e.createIn(old, sandbox.Spec{Limits: e.smallLimits()})
	detached := make(chan error, 1)
	time.AfterFunc(50*time.Millisecond, func() { detached <- old.Detach(e.ctx) })
	next, err := e.manager.ResumeWhenFree(e.ctx, "wanted", sandbox.Spec{})
	require.NoError(e, err)
	assert.Equal(e, id, e.wrap(next).Info().ID)
	require.NoError(e, <-detached)
	assert.ErrorIs(e, short.Err(), sandbox.ErrClosed, "one that cannot outlive its owner is closed")
}

func adopterDoesNotFit(e *env) {
	b := e.create(e.outliving("particular", sandbox.Spec{Labels: map[string]string{"old": "a"}}))
	b.startAndAwait(guest("hang", "sleep"))
	b.write("/file", "unsaved")
	b.detach()
	for _, changes := range []sandbox.Spec{{Dir: "/tmp"}, {Mounts: []sandbox.Mount{{Path: "/new"}}}} {
		_, err := e.manager.Resume(e.ctx, "particular", changes)
		assert.ErrorIs(e, err, sandbox.ErrIncompatible, "%+v", changes)
	}
	strict := e.openWith(e.T, sandbox.Config{StateDir: e.stateDir, Ceiling: new(sandbox.Ceiling)})
	_, err := strict.Resume(e.ctx, "particular", sandbox.Spec{})
	assert.ErrorIs(e, err, sandbox.ErrOverCeiling)

	b = e.resume(e.manager, "particular", sandbox.Spec{Labels: map[string]string{"new": "b"}})
	assert.Len(e, b.processes(), 1)
	assert.Len(e, b.Info().Labels, 2)
	b.detach()
	b = e.resume(e.manager, "particular", sandbox.Spec{Dir: "/tmp", FilesOnly: true, Reset: sandbox.ResetOutlive})
	assert.Empty(e, b.processes())
	assert.Equal(e, "unsaved", b.read("/file"))
	assert.ErrorIs(e, b.Detach(e.ctx), sandbox.ErrInvalid)
	assert.ErrorIs(e, e.tryCreate(sandbox.Spec{Outlive: time.Minute}), sandbox.ErrInvalid, "it has no name")
}

// adoptedIsOrdinary checks that mounts, resizes, snapshots and pauses work after an adoption, and adoptions after
// those.
func adoptedIsOrdinary(e *env) {
	spec := sandbox.Spec{Persistence: e.caps.Persistence, Limits: sandbox.Limits{Memory: 256 << 20}}
	b := e.create(e.outliving("ordinary", spec))
	b.write("/d/file", "first")
	b.mount(b.snapshotDir("/d"), "/early")
	b.startTally(0)
	b = b.handOver(sandbox.Spec{})
	b.output(guest("append", "/early/file", ", and more"))
	b.mount(b.snapshotDir("/early"), "/late")
	if e.caps.Has(provider.Resize) {
		b.resize(sandbox.Limits{Memory: 128 << 20})
	}
	limits := b.Info().Limits

	b = b.handOver(sandbox.Spec{})
	assert.Equal(e, limits, b.Info().Limits)
	assert.Equal(e, "first, and more", b.fork(1, sandbox.ForkOptions{})[0].read("/late/file"))
	assert.Equal(e, 1, b.askTally().count)
	b.detach()
	require.NoError(e, e.manager.Stop(e.ctx, "ordinary"))

	b = e.resume(e.manager, "ordinary", sandbox.Spec{}).handOver(sandbox.Spec{})
	assert.Equal(e, "first, and more", b.read("/early/file"))
	if e.caps.Persistence == sandbox.Memory {
		assert.Equal(e, 2, b.askTally().count)
	}
	next, err := b.Rollback(e.ctx, b.snapshot(sandbox.SnapshotOptions{}))
	require.NoError(e, err)
	assert.Equal(e, "first", e.wrap(next).handOver(sandbox.Spec{}).read("/d/file"))
}

// adoptedSecret checks what an adopter does about a secret whose value only the last owner had.
func adoptedSecret(e *env) {
	b := e.create(e.outliving("trusted", sandbox.Spec{}))
	cmd := withPassword(shell(`echo start; read go; guest write /leak "$PASSWORD"; guest echo "$API_TOKEN"`))
	cmd.Env = map[string]string{"API_TOKEN": "dummy-remembered-token"}
	cmd.OpenStdin = true
	p, _ := b.startAndAwait(cmd)

	b = b.handOver(sandbox.Spec{})
	assert.True(e, b.Info().Marked)
	p, _ = b.attach(p.ID(), 0)
	require.NoError(e, p.CloseInput(e.ctx))
	b.wait(p)
	b.output(guest("echo", "dummy-password", "dummy-remembered-token"))
	b.assertMasked("dummy-password", "dummy-remembered-token")
	assert.ErrorIs(e, b.Pause(e.ctx), sandbox.ErrSecret)
	require.NoError(e, b.files.Remove(e.ctx, "/leak"))
}
