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

var memoryCases = keeping(provider.Memory,
	needing("EveryGenerationIsExact", func(e *env) { generations(e, withMemory) }, provider.Ports),
	needing("ClonesGoOnApart", clones, provider.Ports),
	needing("APauseKeepsProcessesAndNotTheTime", pausedMemory, provider.Ports),
	needing("StreamsAndEgressGoOn", streamsGoOn, provider.Egress),
	needing("WhatIsHeldOpenStaysSo", heldOpen),
	needing("AnImageIsKeptWarmOnRequest", keptWarm, provider.Ports),
	needing("ADifferenceIsNamed", memoryMustFit),
	needing("OnlyAPlainVariableIsInTheImage", secretsInMemory, provider.Egress),
)

var withMemory = sandbox.SnapshotOptions{Memory: true}

// smallLimits spare an engine that writes out all of a guest's memory.
func (e *env) smallLimits() sandbox.Limits {
	if e.caps.Has(provider.MemoryLimit) {
		return sandbox.Limits{Memory: 128 << 20}
	}
	return sandbox.Limits{}
}

const tallyPort = 7000

func (b box) startTally(onRestore sandbox.Signal) *sandbox.Process {
	cmd := guest("tally", fmt.Sprint("127.0.0.1:", tallyPort))
	cmd.OnRestore = onRestore
	p, _ := b.started(cmd)
	return p
}

type tallied struct {
	pid, count int
	random     uint64
}

func (b box) askTally() (answer tallied) {
	b.Helper()
	conn, err := b.Dial(b.ctx, tallyPort)
	require.NoError(b, err)
	defer conn.Close()
	_, err = fmt.Fscan(conn, &answer.pid, &answer.count, &answer.random)
	require.NoError(b, err)
	return answer
}

func (b box) attach(id sandbox.ProcessID, offset int64) (*sandbox.Process, *transcript) {
	b.Helper()
	out := new(transcript)
	p, err := b.Attach(b.ctx, id, sandbox.AttachOptions{Stdout: out, Offset: offset})
	require.NoError(b, err)
	return p, out
}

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
	kernel, own := map[string]bool{}, map[uint64]bool{}
	for _, fork := range forks {
		_, out := fork.attach(tally.ID(), 0)
		fork.eventually("it hears of the restore", func() bool { return strings.Contains(out.String(), "reseeded") })
	}
	all := slices.Concat(forks, []box{b})
	for _, one := range all {
		answer := one.askTally()
		assert.Equal(e, []int{before.pid, 4}, []int{answer.pid, answer.count})
		kernel[one.output(shell("head -c 16 /dev/urandom"))], own[answer.random] = true, true
	}
	assert.Len(e, kernel, len(all))
	assert.Len(e, own, len(all))
	e.assertApart(all, "/d/file", "/early/file", "/late/file")

	forks[0].mount(forks[0].snapshotDir("/late"), "/later")
	assert.Equal(e, "shared0", forks[0].read("/later/file"))
}

func pausedMemory(e *env) {
	spec := sandbox.Spec{Persistence: sandbox.Memory, Limits: e.smallLimits(), Mounts: []sandbox.Mount{{Path: "/v", Volume: "paused"}}}
	if e.caps.Has(provider.Users) {
		spec.User, spec.Dir = "app", "/home/app"
	}
	b := e.create(spec)
	b.startTally(0)
	b.write("/v/file", "x")
	first, who := b.askTally(), b.output(shell("id; pwd; echo $HOME"))
	require.NoError(e, b.Pause(e.ctx))
	time.Sleep(time.Duration(e.scaled(3, 60)) * time.Second)

	b = e.resume(e.open(e.T, e.stateDir), b.Info().Name, sandbox.Spec{})
	earliest := time.Now().Unix()
	now, err := strconv.ParseInt(b.output(guest("now")), 10, 64)
	require.NoError(e, err)
	assert.True(e, earliest-1 <= now && now <= time.Now().Unix()+1, "the guest's time is %d, and the host's %d", now, earliest)
	second := b.askTally()
	assert.Equal(e, []int{first.pid, 2}, []int{second.pid, second.count})
	assert.Equal(e, who, b.output(shell("id; pwd; echo $HOME")))
	assert.Equal(e, "x", b.read("/v/file"))

	require.NoError(e, b.Close())
	images, _ := filepath.Glob(filepath.Join(e.memoryDir, "*"))
	assert.Empty(e, images, "nothing stays decrypted")
}

func streamsGoOn(e *env) {
	mock := webtest.Start(e, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.Header.Get("Authorization") == dummySecret)
	}), "api.test")
	feed := e.tcpMock(func(conn net.Conn) {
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
	ticker, ticks := b.started(guest("tick"))
	assertUnbroken := func(text string) {
		lines := strings.Split(text, "\n")
		for i, line := range lines[:len(lines)-1] {
			require.Equal(e, fmt.Sprint("start ", i), line)
		}
	}
	for range e.scaled(2, 50) {
		talk := guest("talk", "feed.test:9")
		talk.OpenStdin = true
		download, _ := b.started(talk)
		seen := ticks.String()
		spec.From = b.snapshot(withMemory)

		clone := e.create(spec)
		old, _ := clone.attach(download.ID(), 0)
		clone.wait(old) // its connection was the source's
		_, rest := clone.attach(ticker.ID(), int64(len(seen)))
		upToNow := len(ticks.String())
		for _, one := range []box{clone, b} {
			assert.Equal(e, "200 true", one.output(fetch("https://api.test", "Authorization", "$KEY")))
		}
		assert.Equal(e, env, clone.output(guest("env")), "its placeholders are the same")
		e.eventually("both go on", func() bool { return len(seen)+len(rest.String()) > upToNow && len(ticks.String()) > upToNow })
		assertUnbroken(seen + rest.String())
		require.NoError(e, errors.Join(clone.Close(), download.Kill(e.ctx), e.store().Remove(e.ctx, spec.From)))
	}
	assertUnbroken(ticks.String())
	assert.Positive(e, ticker.Offset())

	spec.From, spec.Egress = b.snapshot(withMemory), egress.Policy{}
	assert.Contains(e, e.create(spec).output(fetch("https://api.test")), "403 ", "a snapshot carries no permission")
}

func heldOpen(e *env) {
	b := e.create(sandbox.Spec{Limits: e.smallLimits()})
	cmd := guest("hold")
	cmd.OpenStdin = true
	holder, _ := b.started(cmd)
	var shell *sandbox.Process
	if e.caps.Has(provider.Terminals) {
		shell, _ = b.started(sandbox.Cmd{
			Args: []string{"sh", "-c", "echo start; read word; echo got $word"}, OpenStdin: true, Terminal: &sandbox.WindowSize{},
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

func memoryMustFit(e *env) {
	b := e.create(sandbox.Spec{Limits: e.smallLimits()})
	b.write("/file", "kept")
	b.started(guest("hang", "sleep"))
	spec := sandbox.Spec{From: b.snapshot(withMemory)}
	info, err := e.store().Get(e.ctx, spec.From)
	require.NoError(e, err)
	assert.Equal(e, e.caps.Version, info.Needs["engine"])
	assert.NotEmpty(e, info.Needs["CPU features"])

	if spec.AllowNewPrivileges = e.caps.Has(provider.NewPrivileges); spec.AllowNewPrivileges {
		err := e.ask(spec)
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
	stranger := e.openWith(e.T, sandbox.Config{StateDir: e.stateDir, Snapshots: snapshot.Options{Key: key}})
	_, err = stranger.Create(e.ctx, e.complete(sandbox.Spec{From: spec.From}))
	assert.ErrorIs(e, err, snapshot.ErrWrongKey)
}

func secretsInMemory(e *env) {
	const plain = "dummy-plain-variable"
	mock, _ := e.mirror()
	policy := egress.Policy{Allow: []string{"api.test"}, Routes: mock.Routes(), Secrets: secretFor("api.test")}
	b := e.create(sandbox.Spec{Image: e.fetchImage(mock), Egress: policy, Env: map[string]string{"PLAIN": plain}, Limits: e.smallLimits()})
	b.output(fetch("https://api.test", "Authorization", "$KEY"))
	b.started(guest("hang", "sleep"))
	found := func(opts sandbox.SnapshotOptions) (names []string) {
		findings, err := e.store().Scan(e.ctx, b.snapshot(opts), map[string]string{"plain": plain, "secret": dummySecret, "late": "dummy-password"})
		require.NoError(e, err)
		for _, f := range findings {
			names = append(names, f.Secret)
		}
		return slices.Compact(slices.Sorted(slices.Values(names)))
	}
	assert.Equal(e, []string{"plain"}, found(withMemory))

	b.started(withPassword(guest("hang", "sleep")))
	_, err := b.Snapshot(e.ctx, withMemory)
	assert.ErrorIs(e, err, sandbox.ErrSecret)
	override := sandbox.SnapshotOptions{Memory: true, EvenIfMarked: true}
	assert.Equal(e, []string{"late", "plain"}, found(override))

	b.started(guest("hang", "sleep", dummySecret))
	_, err = b.Snapshot(e.ctx, override)
	assert.ErrorContains(e, err, `KEY is in "(memory)`)
	b.output(guest("echo"))
}

func keptWarm(e *env) {
	stateDir := testenv.TempDir(e)
	m := e.openWith(e.T, sandbox.Config{StateDir: stateDir, KeepWarm: time.Hour})
	source := e.createIn(m, sandbox.Spec{Limits: e.smallLimits()})
	source.startTally(0)
	want := source.askTally().count + 1
	spec := sandbox.Spec{From: source.snapshot(withMemory)}
	require.NoError(e, source.Close())
	var kept [2][]string
	for i := range kept {
		b := e.createIn(m, spec)
		assert.Equal(e, want, b.askTally().count)
		require.NoError(e, b.Close())
		kept[i] = testenv.Leftovers(e, stateDir)
	}
	assert.NotEmpty(e, kept[0])
	assert.Equal(e, kept[0], kept[1], "it was decrypted once")
	require.NoError(e, m.Close())
	assert.Empty(e, testenv.Leftovers(e, stateDir))
}
