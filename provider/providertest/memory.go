package providertest

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/internal/testutil/webtest"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/snapshot"
)

var memoryCases = withPersistence(provider.Memory,
	newCase("EveryGenerationIsExact", func(e *env) { generations(e, memorySnapshot) }, provider.Ports),
	newCase("ClonesGoOnApart", clones, provider.Ports),
	newCase("APauseKeepsProcessesAndNotTheTime", pausedMemory, provider.Ports),
	newCase("StreamsAndEgressGoOn", streamsContinue, provider.Egress),
	newCase("WhatIsHeldOpenStaysSo", heldOpen),
	newCase("AnImageIsKeptWarmOnRequest", keptWarm, provider.Ports),
	newCase("ALaterPauseStoresWhatHasChanged", laterPause, provider.Ports),
	newCase("DamageEndsItAndLeavesItsFiles", damagedMemory, provider.Ports),
	newCase("ADifferenceIsNamed", memoryMustFit),
	newCase("OnlyAPlainVariableIsInTheImage", secretsInMemory, provider.Egress),
)

// memorySnapshot asks for a snapshot that includes the running processes.
var memorySnapshot = sandbox.SnapshotOptions{Memory: true}

// smallLimits returns a low memory limit, if the engine has such limits, because some engines save all of a guest's
// memory.
func (e *env) smallLimits() sandbox.Limits {
	if e.caps.Has(provider.MemoryLimit) {
		return sandbox.Limits{Memory: 128 << 20}
	}
	return sandbox.Limits{}
}

// tallyPort is where the server of startTally listens.
const tallyPort = 7000

// startTally starts a server that counts its connections. The count is only in memory, so it shows whether a process
// was resumed.
func (b testSandbox) startTally(onRestore sandbox.Signal) *sandbox.Process {
	cmd := guest("tally", fmt.Sprint("127.0.0.1:", tallyPort))
	cmd.OnRestore = onRestore
	p, _ := b.startAndAwait(cmd)
	return p
}

// tallyReply is what the server of startTally answers: its process id, its count of connections, and its next random
// number.
type tallyReply struct {
	pid, count int
	random     uint64
}

// askTally connects once to the server of startTally.
func (b testSandbox) askTally() (answer tallyReply) {
	b.Helper()
	conn, err := b.Dial(b.ctx, tallyPort)
	require.NoError(b, err)
	defer conn.Close()
	_, err = fmt.Fscan(conn, &answer.pid, &answer.count, &answer.random)
	require.NoError(b, err)
	return answer
}

// attach attaches to a process, and returns a buffer that gets the output from offset on.
func (b testSandbox) attach(id sandbox.ProcessID, offset int64) (*sandbox.Process, *syncBuffer) {
	b.Helper()
	out := new(syncBuffer)
	p, err := b.Attach(b.ctx, id, sandbox.AttachOptions{Stdout: out, Offset: offset})
	require.NoError(b, err)
	return p, out
}

// clones checks that forks with memory continue the same processes, with separate files and random numbers.
func clones(e *env) {
	b := e.create(sandbox.Spec{Limits: e.smallLimits(), Mounts: []sandbox.Mount{{Path: "/early"}}})
	b.write("/d/file", "shared")
	b.write("/early/file", "shared")
	b.mount(b.snapshotDir("/d"), "/late")
	tally := b.startTally(sandbox.SIGUSR1)
	b.askTally()
	b.askTally()
	before := b.askTally()

	forks := b.fork(e.scaled(2, 8), sandbox.ForkOptions{Memory: true})
	kernel := map[string]bool{}
	own := map[uint64]bool{}
	for _, fork := range forks {
		_, out := fork.attach(tally.ID(), 0)
		fork.eventually("it hears of the restore", func() bool { return strings.Contains(out.String(), "reseeded") })
	}
	all := slices.Concat(forks, []testSandbox{b})
	for _, one := range all {
		answer := one.askTally()
		assert.Equal(e, []int{before.pid, 4}, []int{answer.pid, answer.count})
		kernel[one.output(shell("head -c 16 /dev/urandom"))] = true
		own[answer.random] = true
	}
	assert.Len(e, kernel, len(all))
	assert.Len(e, own, len(all))
	e.assertFilesAreSeparate(all, "/d/file", "/early/file", "/late/file")

	forks[0].mount(forks[0].snapshotDir("/late"), "/later")
	assert.Equal(e, "shared0", forks[0].read("/later/file"))
}

// pausedMemory checks that processes continue after a pause, and that the guest's clock catches up.
func pausedMemory(e *env) {
	spec := sandbox.Spec{
		Persistence: sandbox.Memory,
		Limits:      e.smallLimits(),
		Mounts:      []sandbox.Mount{{Path: "/v", Volume: "paused"}},
	}
	if e.caps.Has(provider.Users) {
		spec.User = "app"
		spec.Dir = "/home/app"
	}
	b := e.create(spec)
	b.startTally(0)
	b.write("/v/file", "x")
	first := b.askTally()
	who := b.output(shell("id; pwd; echo $HOME"))
	require.NoError(e, b.Pause(e.ctx))
	time.Sleep(time.Duration(e.scaled(3, 60)) * time.Second)

	b = e.resume(e.open(e.T, e.stateDir), b.Info().Name, sandbox.Spec{})
	earliest := time.Now().Unix()
	now, err := strconv.ParseInt(b.output(guest("now")), 10, 64)
	require.NoError(e, err)
	assert.True(e, earliest-1 <= now && now <= time.Now().Unix()+1, "the guest's time is %d, and the host's %d", now,
		earliest)
	second := b.askTally()
	assert.Equal(e, []int{first.pid, 2}, []int{second.pid, second.count})
	assert.Equal(e, who, b.output(shell("id; pwd; echo $HOME")))
	assert.Equal(e, "x", b.read("/v/file"))

	require.NoError(e, b.Close())
	images, _ := filepath.Glob(filepath.Join(e.memoryDir, "*"))
	assert.Empty(e, images, "nothing stays decrypted")
}

// streamsContinue checks that output and egress continue in a sandbox and in its clone, and that the clone's old
// connections end.
func streamsContinue(e *env) {
	mock := webtest.Start(e, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.Header.Get("Authorization") == dummySecret)
	}), "api.test")
	feed := e.startTCPMock(func(conn net.Conn) {
		fmt.Fprint(conn, "start")
		_, _ = io.Copy(io.Discard, conn)
	})
	policy := egress.Policy{
		Allow: []string{"api.test", "feed.test:9"}, Secrets: secretFor("api.test"),
		Routes: append(mock.Routes(), egress.Route{Host: "feed.test:9", Address: feed}),
	}
	spec := sandbox.Spec{Image: e.fetchImage(mock), Egress: policy, Limits: e.smallLimits()}
	b := e.create(spec)
	env := b.output(guest("env"))
	ticker, ticks := b.startAndAwait(guest("tick"))
	assertUnbroken := func(text string) {
		lines := strings.Split(text, "\n")
		for i, line := range lines[:len(lines)-1] {
			require.Equal(e, fmt.Sprint("start ", i), line)
		}
	}
	for range e.scaled(2, 50) {
		talk := guest("talk", "feed.test:9")
		talk.OpenStdin = true
		download, _ := b.startAndAwait(talk)
		seen := ticks.String()
		spec.From = b.snapshot(memorySnapshot)

		clone := e.create(spec)
		old, _ := clone.attach(download.ID(), 0)
		clone.wait(old) // its connection was the source's
		_, rest := clone.attach(ticker.ID(), int64(len(seen)))
		upToNow := len(ticks.String())
		for _, one := range []testSandbox{clone, b} {
			assert.Equal(e, "200 true", one.output(fetch("https://api.test", "Authorization", "$KEY")))
		}
		assert.Equal(e, env, clone.output(guest("env")), "its placeholders are the same")
		e.eventually("both go on", func() bool {
			return len(seen)+len(rest.String()) > upToNow && len(ticks.String()) > upToNow
		})
		assertUnbroken(seen + rest.String())
		closeErr := clone.Close()
		killErr := download.Kill(e.ctx)
		removeErr := e.store().Remove(e.ctx, spec.From)
		require.NoError(e, errors.Join(closeErr, killErr, removeErr))
	}
	assertUnbroken(ticks.String())
	assert.Positive(e, ticker.Offset())

	spec.From = b.snapshot(memorySnapshot)
	spec.Egress = egress.Policy{}
	assert.Contains(e, e.create(spec).output(fetch("https://api.test")), "403 ", "a snapshot carries no permission")
}

// heldOpen checks that a connection, a lock, a deleted file and a terminal stay open across a fork with memory.
func heldOpen(e *env) {
	b := e.create(sandbox.Spec{Limits: e.smallLimits()})
	cmd := guest("hold")
	cmd.OpenStdin = true
	holder, _ := b.startAndAwait(cmd)
	var shell *sandbox.Process
	if e.caps.Has(provider.Terminals) {
		shell, _ = b.startAndAwait(sandbox.Cmd{
			Args:      []string{"sh", "-c", "echo start; read word; echo got $word"},
			OpenStdin: true,
			Terminal:  &sandbox.WindowSize{},
		})
	}
	for _, one := range append(b.fork(1, sandbox.ForkOptions{Memory: true}), b) {
		p, out := one.attach(holder.ID(), 0)
		require.NoError(e, p.CloseInput(e.ctx))
		assert.Zero(e, one.wait(p).ExitCode)
		assert.Equal(e, "start\ndeleted sent locked", out.String())
		if shell != nil {
			p, out = one.attach(shell.ID(), 0)
			require.NoError(e, p.Input(e.ctx, []byte("typed\n")))
			one.wait(p)
			assert.Contains(e, out.String(), "got typed")
		}
	}
}

// memoryMustFit checks that memory is refused under other settings or another key, and that FilesOnly still gets the
// files.
func memoryMustFit(e *env) {
	b := e.create(sandbox.Spec{Limits: e.smallLimits()})
	b.write("/file", "kept")
	b.startAndAwait(guest("hang", "sleep"))
	spec := sandbox.Spec{From: b.snapshot(memorySnapshot)}
	info, err := e.store().Get(e.ctx, spec.From)
	require.NoError(e, err)
	assert.Equal(e, e.caps.Version, info.Needs["engine"])
	assert.NotEmpty(e, info.Needs["CPU features"])

	spec.AllowNewPrivileges = e.caps.Has(provider.NewPrivileges)
	if spec.AllowNewPrivileges {
		err := e.tryCreate(spec)
		assert.ErrorIs(e, err, sandbox.ErrIncompatible)
		assert.ErrorContains(e, err, `allowing new privileges was "false" and is "true"`)
	}
	spec.FilesOnly = true
	cold := e.create(spec)
	assert.Equal(e, "kept", cold.read("/file"))
	running, err := cold.Processes(e.ctx)
	require.NoError(e, err)
	assert.Empty(e, running)

	key, err := snapshot.NewKey()
	require.NoError(e, err)
	otherManager := e.openWith(e.T, sandbox.Config{StateDir: e.stateDir, Snapshots: snapshot.Options{Key: key}})
	_, err = otherManager.Create(e.ctx, e.withDefaults(sandbox.Spec{From: spec.From}))
	assert.ErrorIs(e, err, snapshot.ErrWrongKey)
}

// secretsInMemory checks that saved memory holds no egress secret, and holds a command's secret only with
// EvenIfMarked.
func secretsInMemory(e *env) {
	const plain = "dummy-plain-variable"
	mock, _ := e.startEchoServer()
	policy := egress.Policy{Allow: []string{"api.test"}, Routes: mock.Routes(), Secrets: secretFor("api.test")}
	b := e.create(sandbox.Spec{
		Image:  e.fetchImage(mock),
		Egress: policy,
		Env:    map[string]string{"PLAIN": plain},
		Limits: e.smallLimits(),
	})
	b.output(fetch("https://api.test", "Authorization", "$KEY"))
	b.startAndAwait(guest("hang", "sleep"))
	found := func(opts sandbox.SnapshotOptions) (names []string) {
		findings, err := e.store().Scan(e.ctx, b.snapshot(opts), map[string]string{
			"plain":  plain,
			"secret": dummySecret,
			"late":   "dummy-password",
		})
		require.NoError(e, err)
		for _, f := range findings {
			names = append(names, f.Secret)
		}
		return slices.Compact(slices.Sorted(slices.Values(names)))
	}
	assert.Equal(e, []string{"plain"}, found(memorySnapshot))

	b.startAndAwait(withPassword(guest("hang", "sleep")))
	_, err := b.Snapshot(e.ctx, memorySnapshot)
	assert.ErrorIs(e, err, sandbox.ErrSecret)
	override := sandbox.SnapshotOptions{Memory: true, EvenIfMarked: true}
	assert.Equal(e, []string{"late", "plain"}, found(override))

	marked, err := b.Snapshot(e.ctx, override)
	require.NoError(e, err)
	pool, err := e.manager.NewPool(e.ctx, sandbox.PoolConfig{
		Spec: e.withDefaults(sandbox.Spec{From: marked, Image: b.Info().Image}), Max: 1,
	})
	require.NoError(e, err)
	defer pool.Close()
	_, err = pool.Claim(e.ctx, sandbox.Claim{})
	assert.ErrorIs(e, err, sandbox.ErrSecret, "every claim would get the secret")

	b.startAndAwait(guest("hang", "sleep", dummySecret))
	_, err = b.Snapshot(e.ctx, override)
	assert.ErrorContains(e, err, `KEY is in "(memory)`)
	b.output(guest("echo"))
}

// keptWarm checks that, with KeepWarm, saved memory is decrypted once for several sandboxes, or else never written out.
func keptWarm(e *env) {
	stateDir := testenv.TempDir(e)
	m := e.openWith(e.T, sandbox.Config{StateDir: stateDir, KeepWarm: time.Hour})
	source := e.createIn(m, sandbox.Spec{Limits: e.smallLimits()})
	source.startTally(0)
	want := source.askTally().count + 1
	spec := sandbox.Spec{From: source.snapshot(memorySnapshot)}
	require.NoError(e, source.Close())
	var kept [2][]string
	for i := range kept {
		b := e.createIn(m, spec)
		assert.Equal(e, want, b.askTally().count)
		require.NoError(e, b.Close())
		kept[i] = testenv.Leftovers(e, stateDir)
	}
	assert.Equal(e, e.caps.Has(provider.LazyMemory), len(kept[0]) == 0)
	assert.Equal(e, kept[0], kept[1], "it was decrypted once")
	require.NoError(e, m.Close())
	assert.Empty(e, testenv.Leftovers(e, stateDir))
}
