package providertest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/handle"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/internal/testutil/webtest"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/workspace"
)

var auditCases = slices.Concat([]testCase{
	newCase("ConcurrentCommandsAreEachRecorded", concurrentRecords),
	newCase("TrafficPassesTheGate", gatedTraffic, provider.Egress),
	newCase("WhatACommandStartsIsRecorded", startedPrograms, provider.Subprocesses),
}, withPersistence(provider.Filesystem,
	newCase("EveryWayOutPassesTheGate", gatedActions),
	newCase("ALogGoesOnAndCopiesCiteIt", logLineage),
	newCase("AFloodStopsOnlyItsOwnSandbox", floodedLog, provider.Egress),
), guardCases)

// readLog exports the audit log id, verifies the export, and returns its records. If a head is given, the log must
// contain that head.
func (e *env) readLog(
	m *sandbox.Manager, id string, heads ...audit.Head,
) (report audit.Report, records []audit.Record) {
	e.Helper()
	logs, err := m.Audit()
	require.NoError(e, err)
	var bundle bytes.Buffer
	require.NoError(e, logs.Export(e.ctx, id, &bundle))
	require.NotContains(e, bundle.String(), dummySecret)
	var trust audit.Trust
	if len(heads) > 0 {
		trust.Head = heads[0]
	}
	trust.Keys, err = audit.ParseKeys(logs.PublicKey())
	require.NoError(e, err)
	report, err = audit.Read(&bundle, trust, func(r audit.Record) error {
		records = append(records, r)
		return nil
	})
	require.NoError(e, err)
	return report, records
}

// records returns the records of one kind in the sandbox's audit log.
func (b testSandbox) records(kind audit.Kind) []audit.Record {
	b.Helper()
	_, records := b.readLog(b.manager, b.Info().Log)
	return slices.DeleteFunc(records, func(r audit.Record) bool { return r.Kind != kind })
}

// decisions describes each decision in the sandbox's audit log.
func (b testSandbox) decisions() []string {
	b.Helper()
	_, records := b.readLog(b.manager, b.Info().Log)
	return decisionsIn(records)
}

// concurrentRecords checks that each of many concurrent commands is recorded with its own outcome.
func concurrentRecords(e *env) {
	b := e.createDefault()
	count := e.scaled(20, 100)
	var commands sync.WaitGroup
	for i := range count {
		commands.Go(func() {
			_, err := b.Exec(e.ctx, guest("exit", fmt.Sprint(i)))
			assert.NoError(e, err)
		})
	}
	commands.Wait()
	logs, err := e.manager.Audit()
	require.NoError(e, err)
	_, err = handle.Value(logs).Resume(e.ctx, b.Info().Log)
	require.ErrorIs(e, err, audit.ErrInUse)
	require.NoError(e, b.Close())

	report, records := e.readLog(e.manager, b.Info().Log)
	assert.True(e, report.Ended)
	outcomes := b.records(audit.Done)
	require.Len(e, outcomes, count)
	for _, r := range outcomes {
		assert.Equal(e, records[r.Of-1].Args[2], fmt.Sprint(*r.Outcome.ExitCode))
	}
}

var errDenied = errors.New("the person said no")

// decider refuses the actions whose description contains a given text.
type decider struct {
	mu      sync.Mutex // guards refused
	refused string
}

// refuse sets the text to refuse. An empty text allows everything.
func (j *decider) refuse(text string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.refused = text
}

func (j *decider) decide(_ context.Context, _ sandbox.Listing, action audit.Action) error {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.refused != "" && strings.Contains(action.String(), j.refused) {
		return errDenied
	}
	return nil
}

// withOwnManager returns an env like e, with a new manager and state directory.
func (e *env) withOwnManager(cfg sandbox.Config) *env {
	cfg.StateDir = testenv.TempDir(e)
	return &env{e.T, &suite{
		Config:    e.Config,
		testName:  e.testName,
		stateDir:  cfg.StateDir,
		memoryDir: e.memoryDir,
		manager:   e.openWith(e.T, cfg),
		caps:      e.caps,
		image:     e.image,
		baseLayer: e.baseLayer,
	}, e.ctx}
}

// gatedActions checks that each kind of action is put to Config.Decide, happens only if allowed, and is recorded.
func gatedActions(e *env) {
	j := new(decider)
	checkout := e.checkout(map[string]string{"file": "one"})
	e = e.withOwnManager(sandbox.Config{Decide: j.decide})
	b := e.inWorkspace(checkout, sandbox.Spec{})
	host := e.TempDir()
	b.write("file", "two")
	// failure drops the first result of a call.
	failure := func(_ any, err error) error { return err }
	exists := func(path string) func() bool {
		return func() bool { return !errors.Is(failure(b.files.Lstat(e.ctx, path)), fs.ErrNotExist) }
	}
	snapshots := e.snapshotCount()
	ways := []struct {
		action      string
		try         func() error
		hasHappened func() bool
	}{
		{
			"command [guest write /ran x]",
			func() error { return failure(b.Exec(e.ctx, guest("write", "/ran", "x"))) },
			exists("/ran"),
		},
		{
			"file write /written",
			func() error { return b.files.WriteFile(e.ctx, "../written", nil, 0) },
			exists("/written"),
		},
		{
			"file rename /moved from /written",
			func() error { return b.files.Rename(e.ctx, "/written", "/moved") },
			exists("/moved"),
		},
		{"file open /workspace/file", func() error { return failure(b.files.ReadFile(e.ctx, "file")) }, nil},
		{"file copy in", func() error { return b.files.CopyIn(e.ctx, host, "/copied") }, exists("/copied")},
		{
			"file copy out",
			func() error { return b.files.CopyOut(e.ctx, "file", filepath.Join(host, "new", "file")) },
			func() bool { return failure(os.Stat(filepath.Join(host, "new"))) == nil },
		},
		{"mount /more", func() error { return b.Mount(e.ctx, sandbox.Mount{Path: "/more"}) }, exists("/more")},
		{
			"snapshot take",
			func() error { return failure(b.Snapshot(e.ctx, sandbox.SnapshotOptions{})) },
			func() bool { return e.snapshotCount() > snapshots },
		},
		{
			"patch apply modified file",
			func() error { return b.changes().Apply(e.ctx, workspace.Review{}) },
			func() bool { return readText(e, filepath.Join(checkout, "file")) == "two" },
		},
		{
			"secret [guest] with PASSWORD",
			func() error { return failure(b.Exec(e.ctx, withPassword(guest("echo")))) },
			func() bool { return b.Info().Marked },
		},
	}
	for _, way := range ways {
		for _, verdict := range []audit.Verdict{audit.Denied, audit.Allowed} {
			var want error
			var refused string
			if verdict == audit.Denied {
				want = errDenied
				refused = strings.ReplaceAll(way.action, "copy ", `"copy `)
			}
			j.refuse(refused)
			require.ErrorIs(e, way.try(), want, way.action)
			if way.hasHappened != nil {
				assert.Equal(e, verdict == audit.Allowed, way.hasHappened(), way.action)
			}
			assert.Contains(e, strings.ReplaceAll(strings.Join(b.decisions(), "\n"), `"`, ""), string(verdict)+" "+way.action)
		}
	}
	j.refuse("port 80")
	if e.caps.Has(provider.Ports) {
		assert.ErrorIs(e, failure(b.Dial(e.ctx, 80)), sandbox.ErrRefused)
	}
	j.refuse("mount /first")
	mounting := e.withDefaults(sandbox.Spec{Mounts: []sandbox.Mount{{Path: "/first"}}})
	assert.ErrorIs(e, failure(e.manager.Create(e.ctx, mounting)), sandbox.ErrRefused)
	assert.ErrorIs(e, b.files.CopyIn(e.ctx, filepath.Join(e.stateDir, "audit", "key.pem"), "/key"), sandbox.ErrInvalid)
	assert.ErrorIs(e, b.files.CopyOut(e.ctx, "file", filepath.Join(e.stateDir, "audit", "key.pem")), sandbox.ErrInvalid)
	assert.ErrorIs(e, b.files.CopyOut(e.ctx, "/more", filepath.Dir(e.stateDir)), sandbox.ErrInvalid)
	assert.ErrorIs(e, failure(e.createDefault().MountWorkspace(e.ctx, filepath.Dir(e.stateDir), workspace.Options{})),
		sandbox.ErrInvalid)
}

// gatedTraffic checks that connections, uses of secrets and model calls are decided and recorded before they reach
// the server.
func gatedTraffic(e *env) {
	j := new(decider)
	requests := new(syncBuffer)
	e = e.withOwnManager(sandbox.Config{Decide: j.decide})
	mock := webtest.Start(e, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		logs, _ := filepath.Glob(filepath.Join(e.stateDir, "audit", "*", "*.jsonl"))
		fmt.Fprintln(requests, "recorded first:", strings.Contains(readText(e, logs[0]), `"kind":"model"`))
		fmt.Fprint(w, `{"model": "large-1", "usage": {"input_tokens": 70, "output_tokens": 40}}`)
	}), "api.test")
	b := e.create(sandbox.Spec{Image: e.fetchImage(mock), Egress: egress.Policy{
		Allow: []string{"api.test"}, Routes: mock.Routes(), Secrets: secretFor("api.test"), MaxTokens: 100,
	}})
	call := func() string {
		cmd := fetch("https://api.test/v1/messages", "X-Api-Key", "$KEY")
		cmd.Stdin = strings.NewReader(`{"model": "large", "max_tokens": 50}`)
		return b.output(cmd)
	}
	assert.Regexp(e, "^200 ", call())
	for _, refused := range []string{"connection api.test:443", "secret POST", "model large"} {
		require.NoError(e, b.SetEgress(e.ctx, egress.Policy{
			Allow:   []string{"api.test"},
			Routes:  mock.Routes(),
			Secrets: secretFor("api.test"),
		}))
		j.refuse(refused)
		assert.Regexp(e, "^403 .*host refused it", call())
	}
	require.NoError(e, b.SetEgress(e.ctx, egress.Policy{
		Allow:     []string{"api.test"},
		Routes:    mock.Routes(),
		Secrets:   secretFor("api.test"),
		MaxTokens: 100,
	}))
	assert.Regexp(e, "^403 .*budget of tokens", call())
	b.output(fetch("https://other.test/" + dummySecret))
	require.NoError(e, b.Close())

	assert.Equal(e, "recorded first: true\n", requests.String())
	assert.Subset(e, b.decisions(), []string{
		"allowed connection api.test:443", "denied connection api.test:443", "denied connection other.test:443",
		"allowed secret POST api.test:443/v1/messages with KEY", "denied secret POST api.test:443/v1/messages with KEY",
		"allowed model POST api.test:443/v1/messages model large", "denied model POST api.test:443/v1/messages model large",
		"denied model POST api.test:443/v1/messages", `allowed command [fetch "https://other.test/[secret]"]`,
	})
	report, _ := e.readLog(e.manager, b.Info().Log)
	assert.Equal(e, audit.Tokens{Input: 70, Output: 40}, report.Tokens)
	assert.Equal(e, []string{"KEY@api.test"}, b.records(audit.Policy)[0].Rules.Secrets)
}

// startedPrograms checks that the programs that a command starts are recorded as fully as the engine claims, also in
// a fork.
func startedPrograms(e *env) {
	check := func(b testSandbox) {
		b.output(shell("i=0; while [ $i -lt 100 ]; do /bin/true $i; i=$((i+1)); done"))
		lasting, _ := b.startAndAwait(shell("echo start; exec guest hang sleep"))
		tracing := b.records(audit.Ready)[0].Run.Tracing
		if e.Observer != "" {
			require.Equal(e, e.Observer, tracing.Observer)
		}
		if tracing.Coverage == "none" {
			assert.Empty(e, b.records(audit.Process))
			return
		}
		e.eventually("a lasting program is recorded", func() bool {
			return slices.ContainsFunc(b.records(audit.Process), func(r audit.Record) bool {
				return slices.Equal(r.Args, []string{"guest", "hang", "sleep"}) && r.Path == "/bin/guest" && r.PID == lasting.PID()
			})
		})
		if tracing.Coverage == "complete" && len(b.records(audit.Gap)) == 0 {
			e.eventually("two shells and their programs are recorded", func() bool {
				return len(b.records(audit.Process)) == 103
			})
		}
		if tracing.Observer == "sentry" {
			b.assertSentrySeesAll()
		}
	}
	check(e.createDefault())
	if e.caps.Persistence == sandbox.Memory {
		forks, err := e.createDefault().Fork(e.ctx, 1, sandbox.ForkOptions{Memory: true})
		require.NoError(e, err)
		check(e.wrap(forks[0]))
	}
}

// assertSentrySeesAll checks that gVisor's kernel, the sentry, reported every program of startedPrograms in order,
// and that it counts the starts that it cannot describe.
func (b testSandbox) assertSentrySeesAll() {
	processes := b.records(audit.Process)
	require.Len(b, processes, 103)
	for i, r := range processes[1:101] {
		assert.Equal(b, []string{"/bin/true", fmt.Sprint(i)}, r.Args)
	}
	// The sentry cannot put these into a message.
	b.output(shell(`A=$(printf '\377') /bin/true; A=$(guest seq 20000); A=$A B=$A C=$A /bin/true; exit`))
	require.NoError(b, b.Close())
	report, _ := b.readLog(b.manager, b.Info().Log)
	assert.Len(b, b.records(audit.Attempt), 2)
	assert.GreaterOrEqual(b, report.Attempts, int64(2))
}

// logLineage checks that a resumed sandbox continues its log, and that the logs of a fork and a rollback cite that
// log.
func logLineage(e *env) {
	b := e.create(sandbox.Spec{Name: "logged", Persistence: sandbox.Filesystem})
	defer func() { assert.NoError(e, e.manager.Remove(e.ctx, "logged")) }()
	id := b.Info().Log
	b.output(guest("echo", "before"))
	require.NoError(e, b.Pause(e.ctx))
	b = e.resume(e.manager, "logged", sandbox.Spec{})
	require.Equal(e, id, b.Info().Log)
	b.output(guest("echo", "after"))
	forks, err := b.Fork(e.ctx, 1, sandbox.ForkOptions{})
	require.NoError(e, err)
	fork := e.wrap(forks[0])
	next, err := b.Rollback(e.ctx, b.snapshot(sandbox.SnapshotOptions{}))
	require.NoError(e, err)
	require.NoError(e, next.Close())

	for _, child := range []sandbox.Sandbox{fork, next} {
		report, _ := e.readLog(e.manager, child.Info().Log)
		require.Equal(e, id, report.Parent.Log)
		_, records := e.readLog(e.manager, id, report.Parent)
		assert.Subset(e, decisionsIn(records[:report.Parent.Records]),
			[]string{
				"allowed command [guest echo before]", "allowed command [guest echo after]",
				"allowed snapshot fork mode filesystem",
			})
	}
	assert.Len(e, b.records(audit.End), 2)
	assert.Empty(e, b.records(audit.Gap))
}

// floodedLog checks that a sandbox whose log passes its quota is ended and saved, and that another sandbox is
// unaffected.
func floodedLog(e *env) {
	mock, _ := e.startEchoServer()
	e = e.withOwnManager(sandbox.Config{Audit: audit.Options{Quota: 8 << 10}})
	spec := sandbox.Spec{Image: e.fetchImage(mock), Egress: egress.Policy{Allow: []string{"api.test"}}}
	neighbour := e.create(spec)
	spec.Name = "flooded"
	spec.Persistence = sandbox.Filesystem
	b := e.create(spec)
	b.write("/kept", "written before the flood")
	var err error
	for i := 0; err == nil; i++ {
		_, err = b.Exec(e.ctx, fetch(fmt.Sprintf("http://%s%d.test", strings.Repeat("long.", 40), i)))
	}
	require.ErrorIs(e, err, sandbox.ErrNotRecorded)
	<-b.Done()
	require.ErrorIs(e, b.Err(), audit.ErrQuota)
	require.NoError(e, b.Close())
	assert.Regexp(e, "^403 ", neighbour.output(fetch("http://other.test")))

	b = e.resume(e.manager, "flooded", sandbox.Spec{})
	assert.Equal(e, "written before the flood", b.read("/kept"))
	gaps := b.records(audit.Gap)
	require.Len(e, gaps, 1)
	assert.Equal(e, audit.Failure, gaps[0].Op)
}
