package providertest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/provider"
)

var secondTerminalCases = slices.Concat([]testCase{
	newCase("CommandsPassTheOwnersGate", visitorsCommands),
	newCase("FilesPassTheOwnersGate", visitorsFiles),
	newCase("PortsAndTerminals", visitorsPortsAndTerminals, provider.Ports, provider.Terminals),
	newCase("ATimeoutOutlastsTheConnection", visitorsTimeout),
	newCase("TheOwnerCanTurnItOff", noVisitors),
}, withPersistence(provider.Filesystem,
	newCase("SnapshotAndStop", visitorStops),
))

// connect connects to the sandbox through a second manager, until the case ends.
func (b testSandbox) connect() *sandbox.Connection {
	b.Helper()
	conn, err := b.open(b.T, b.stateDir).Connect(b.ctx, cmp.Or(b.Info().Name, b.Info().ID))
	require.NoError(b, err)
	b.Cleanup(func() { assert.NoError(b, conn.Close()) })
	return conn
}

// refusing returns an env whose manager refuses each action that mentions word.
func (e *env) refusing(word string) *env {
	return e.withOwnManager(sandbox.Config{Decide: func(_ context.Context, _ sandbox.Listing, a audit.Action) error {
		if strings.Contains(fmt.Sprint(a), word) {
			return errors.New("not that")
		}
		return nil
	}})
}

func visitorsCommands(e *env) {
	b := e.refusing("forbidden").create(sandbox.Spec{Env: map[string]string{"OWNERS": "value"}})
	conn := b.connect()
	assert.Equal(e, b.Info().ID, conn.Info().ID)

	input := strings.Repeat("0123456789", 300_000)
	result, err := conn.Exec(e.ctx, sandbox.Cmd{
		Args: []string{"guest", "cat"}, Stdin: strings.NewReader(input), MaxCapture: 4 << 20,
	})
	require.NoError(e, err)
	assert.True(e, input == string(result.Stdout), "%d bytes came back", len(result.Stdout))
	result, err = conn.Exec(e.ctx, guest("env"))
	require.NoError(e, err)
	assert.Contains(e, string(result.Stdout), "OWNERS=value")
	result, err = conn.Exec(e.ctx, guest("exit", "3"))
	require.NoError(e, err)
	assert.Equal(e, 3, result.ExitCode)

	for cmd, want := range map[*sandbox.Cmd]error{
		new(guest("echo", "forbidden")):  sandbox.ErrRefused,
		{Args: []string{"absent"}}:       sandbox.ErrCommandNotFound,
		new(withPassword(guest("echo"))): errors.ErrUnsupported,
	} {
		_, err = conn.Exec(e.ctx, *cmd)
		assert.ErrorIs(e, err, want)
	}
	decisions := strings.Join(b.decisions(), "\n")
	assert.Regexp(e, `allowed .*guest exit 3`, decisions)
	assert.Regexp(e, `denied .*forbidden`, decisions)
	assert.True(e, slices.ContainsFunc(b.records(audit.Done), func(r audit.Record) bool {
		return r.Outcome.ExitCode != nil && *r.Outcome.ExitCode == 3
	}))

	owners, _ := b.startAndAwait(guest("hang", "sleep"))
	list, err := conn.Processes(e.ctx)
	require.NoError(e, err)
	require.Len(e, list, 1)
	assert.Equal(e, owners.Offset(), list[0].Offset)
	attached, err := conn.Attach(e.ctx, list[0].ID, sandbox.AttachOptions{})
	require.NoError(e, err)
	require.NoError(e, attached.Kill(e.ctx))
	assert.Contains(e, string(b.wait(attached).Stdout), "start")
	assert.Equal(e, sandbox.SIGKILL, b.wait(owners).Signal)

	running, err := conn.Start(e.ctx, guest("hang", "sleep"))
	require.NoError(e, err)
	require.NoError(e, b.Close())
	_, err = running.Wait(e.ctx)
	assert.ErrorIs(e, err, sandbox.ErrClosed)
	<-conn.Done()
	assert.EqualError(e, conn.Err(), b.Err().Error())
}

func visitorsFiles(e *env) {
	b := e.refusing("forbidden").createDefault()
	files := b.connect().Files()
	source, target := e.TempDir(), e.TempDir()
	require.NoError(e, os.WriteFile(filepath.Join(source, "file"), []byte("copied"), 0o600))
	require.NoError(e, files.CopyIn(e.ctx, source, "/d"))
	require.NoError(e, files.WriteFile(e.ctx, "/d/other", []byte("written"), 0))
	require.NoError(e, files.Rename(e.ctx, "/d/other", "/d/renamed"))
	assert.Equal(e, "copied", b.read("/d/file"))
	require.NoError(e, files.CopyOut(e.ctx, "/d", target))
	text, err := os.ReadFile(filepath.Join(target, "renamed"))
	require.NoError(e, err)
	assert.Equal(e, "written", string(text))
	past := time.Date(2001, 2, 3, 4, 5, 6, 0, time.UTC)
	require.NoError(e, files.SetModTime(e.ctx, "/d/file", past))
	assert.True(e, past.Equal(b.lstat("/d/file").ModTime))

	_, err = files.ReadFile(e.ctx, "/absent")
	assert.ErrorIs(e, err, fs.ErrNotExist)
	assert.Equal(e, 1, strings.Count(err.Error(), "/absent"), err)
	assert.ErrorIs(e, files.CopyIn(e.ctx, source, "/forbidden"), sandbox.ErrRefused)
	assert.NotContains(e, b.listNames("/"), "forbidden")
	var operations []string
	for _, r := range b.records(audit.File) {
		operations = append(operations, r.Op)
	}
	assert.Subset(e, operations, []string{"copy in", "write", "rename", "copy out", "set time"})
}

func visitorsPortsAndTerminals(e *env) {
	b := e.createDefault()
	b.startTally(0)
	conn := b.connect()
	require.NoError(e, conn.WaitForPort(e.ctx, tallyPort))
	port, err := conn.Dial(e.ctx, tallyPort)
	require.NoError(e, err)
	defer port.Close()
	answer, err := io.ReadAll(port)
	require.NoError(e, err)
	assert.Equal(e, "2", strings.Fields(string(answer))[1])
	assert.Len(e, b.records(audit.Port), 2)
	_, err = conn.Dial(e.ctx, tallyPort+1)
	assert.ErrorIs(e, err, syscall.ECONNREFUSED)

	cmd := shell("read go; stty size")
	cmd.OpenStdin, cmd.Terminal = true, &sandbox.WindowSize{Rows: 24, Cols: 80}
	p, err := conn.Start(e.ctx, cmd)
	require.NoError(e, err)
	require.NoError(e, p.Resize(e.ctx, sandbox.WindowSize{Rows: 50, Cols: 132}))
	require.NoError(e, p.Input(e.ctx, []byte("\n")))
	assert.Contains(e, string(b.wait(p).Stdout), "50 132")
}

func visitorsTimeout(e *env) {
	b := e.createDefault()
	conn := b.connect()
	cmd := guest("hang", "sleep")
	cmd.Timeout = 500 * time.Millisecond
	_, err := conn.Start(e.ctx, cmd)
	require.NoError(e, err)
	lasting, err := conn.Start(e.ctx, guest("hang", "sleep"))
	require.NoError(e, err)
	require.NoError(e, conn.Close())
	e.eventually("only the command without a timeout runs", func() bool {
		running := slices.DeleteFunc(b.processes(), func(p sandbox.ProcessInfo) bool { return p.Exit != nil })
		return len(running) == 1 && running[0].ID == lasting.ID()
	})
}

func noVisitors(e *env) {
	e = e.withOwnManager(sandbox.Config{NoConnect: true})
	id := e.createDefault().Info().ID
	other := e.open(e.T, e.stateDir)
	_, err := other.Connect(e.ctx, id)
	assert.ErrorIs(e, err, sandbox.ErrRefused)
	assert.ErrorIs(e, other.Stop(e.ctx, id), sandbox.ErrRefused)
	_, err = other.Connect(e.ctx, "absent")
	assert.ErrorIs(e, err, sandbox.ErrNotFound)
	tenant, err := other.In("tenant")
	require.NoError(e, err)
	_, err = tenant.Connect(e.ctx, id)
	assert.ErrorIs(e, err, sandbox.ErrNotFound)
}

func visitorStops(e *env) {
	b := e.create(sandbox.Spec{Name: "visited", Persistence: sandbox.Filesystem})
	b.write("/file", "first")
	conn := b.connect()
	id, err := conn.Snapshot(e.ctx, sandbox.SnapshotOptions{})
	require.NoError(e, err)
	b.write("/file", "latest")

	other := e.open(e.T, e.stateDir)
	require.NoError(e, other.Stop(e.ctx, "visited"))
	assert.Equal(e, sandbox.Paused, e.stateOf(other, "visited"))
	assert.ErrorIs(e, b.Err(), sandbox.ErrStopped)
	<-conn.Done()
	assert.ErrorIs(e, conn.Err(), sandbox.ErrStopped)
	require.NoError(e, other.Stop(e.ctx, "visited"), "it is stopped already")
	assert.Equal(e, "latest", e.resume(other, "visited", sandbox.Spec{}).read("/file"))
	assert.Equal(e, "first", e.create(sandbox.Spec{From: id}).read("/file"))
}
