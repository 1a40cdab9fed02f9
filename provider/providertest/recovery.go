package providertest

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/workspace"
)

var recoveryCases = withPersistence(provider.Filesystem,
	newCase("TheNextOpenSavesWhatAKilledOwnerLeft", killedOwner),
	newCase("SoDoesAResumeInALiveManager", resumeAfterCrash),
	newCase("AKilledEngineKeepsItsLastSave", killedEngine, provider.Subprocesses),
	newCase("AShutdownWithoutTimeLosesNothing", shutdownWithoutTime),
)

const (
	// ownerVariable names the environment variable that makes Run act as an owner to be killed. Its value is an
	// ownerConfig in JSON.
	ownerVariable = "SANDBOX_TEST_OWNER"
	// ownerReady is the line that the owner prints when it may be killed.
	ownerReady = "the owner is ready"
)

// ownerConfig tells an owner that is going to be killed which sandboxes to create.
type ownerConfig struct {
	StateDir, MemoryDir, Image string
	Limits                     sandbox.Limits
	// All asks for every kind of sandbox, and not for one alone.
	All bool
	// Checkout, if set, is the workspace of one more sandbox.
	Checkout string
	// Outlives asks only for a sandbox that outlives the owner.
	Outlives bool
}

// runAsOwner runs in the process that crashOwner starts. It creates the sandboxes of the ownerConfig in text, leaves
// unsaved changes in them, and then creates and closes sandboxes until it is killed.
func runAsOwner(t *testing.T, cfg Config, text string) {
	var o ownerConfig
	require.NoError(t, json.Unmarshal([]byte(text), &o))
	s := &suite{Config: cfg, image: o.Image, memoryDir: o.MemoryDir}
	s.manager = s.open(t, o.StateDir)
	e := s.newEnv(t)
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin) // the input ends when the parent test does
		os.Exit(1)
	}()
	if o.Outlives {
		e.ownOutliving(o.Limits)
	}

	b := e.create(sandbox.Spec{
		Name:        "files",
		Persistence: sandbox.Filesystem,
		Limits:      o.Limits,
		Mounts:      []sandbox.Mount{{Path: "/v", Volume: "beside"}},
	})
	for _, path := range []string{"/w/saved", "/w/removed", "/v/saved", "/v/removed"} {
		b.write(path, "saved")
	}
	require.NoError(e, b.Pause(e.ctx))
	b = e.resume(e.manager, "files", sandbox.Spec{})
	for _, dir := range []string{"/w", "/v"} {
		b.output(guest("append", dir+"/saved", ", and more"))
		b.output(guest("rename", dir+"/removed", dir+"/new"))
	}
	b.startAndAwait(guest("hang", "sleep"))
	if o.All {
		late := e.create(sandbox.Spec{Limits: o.Limits})
		require.NoError(e, late.Mount(e.ctx, sandbox.Mount{Path: "/late", Volume: "late"}))
		late.write("/late/file", "unsaved")
		marked := e.create(sandbox.Spec{Name: "marked", Persistence: sandbox.Filesystem, Limits: o.Limits})
		marked.output(withPassword(guest("write", "/unscanned", "x")))
		e.create(sandbox.Spec{Limits: o.Limits}).startAndAwait(guest("hang", "sleep"))
		if b.Info().Capabilities.Persistence == sandbox.Memory {
			untouched := e.create(sandbox.Spec{Name: "memory", Persistence: sandbox.Memory, Limits: o.Limits})
			untouched.startAndAwait(guest("hang", "sleep"))
			require.NoError(e, untouched.Pause(e.ctx))
			e.resume(e.manager, "memory", sandbox.Spec{})
		}
	}
	if o.Checkout != "" {
		editor := e.inWorkspace(o.Checkout, sandbox.Spec{Limits: o.Limits})
		editor.output(guest("write", "unreviewed", "x"))
		editor.patch(workspace.Review{})
	}
	fmt.Println(ownerReady)
	for {
		sb, err := e.manager.Create(e.ctx, e.withDefaults(sandbox.Spec{Limits: o.Limits}))
		require.NoError(e, err)
		require.NoError(e, sb.Close())
	}
}

// killOwner starts an owner in another process, and kills it in the middle of its work.
func (e *env) killOwner(o ownerConfig) {
	o.MemoryDir = e.memoryDir
	o.Image = e.image
	o.Limits = e.smallLimits()
	text, err := json.Marshal(o)
	require.NoError(e, err)
	program, err := os.Executable()
	require.NoError(e, err)
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(e.testName), "/", "$/^") + "$"
	cmd := exec.CommandContext(e.ctx, program, "-test.run="+pattern)
	cmd.Env = append(os.Environ(), ownerVariable+"="+string(text))
	cmd.Stderr = os.Stderr
	_, inErr := cmd.StdinPipe()
	output, outErr := cmd.StdoutPipe()
	startErr := cmd.Start()
	require.NoError(e, errors.Join(inErr, outErr, startErr))
	var said strings.Builder
	for lines := bufio.NewScanner(output); lines.Scan() && lines.Text() != ownerReady; {
		said.WriteString(lines.Text() + "\n")
	}
	time.Sleep(10 * time.Millisecond)
	require.NoError(e, cmd.Process.Kill())
	_ = cmd.Wait() // the owner was killed
	require.Empty(e, said.String())
}

// crashOwner is like killOwner, but waits until the owner's guests have stopped, and returns their ids. The survivors
// belong to another owner in the same state directory.
func (e *env) crashOwner(o ownerConfig, survivors ...testSandbox) (ids []string) {
	e.killOwner(o)
	for _, name := range testenv.Leftovers(e, o.StateDir) {
		id, isLock := strings.CutSuffix(name, ".lock")
		if isLock && !slices.ContainsFunc(survivors, func(b testSandbox) bool { return b.Info().ID == id }) {
			ids = append(ids, id)
			// On another machine a guest waits for its owner, who may only have lost the connection.
			e.eventually("its guests stop", func() bool { return e.caps.Remote || testenv.ProcessesOf(id) == nil })
		}
	}
	return ids
}

// assertLatest checks that the sandbox has the changes that runAsOwner left unsaved.
func (b testSandbox) assertLatest() {
	b.Helper()
	for _, dir := range []string{"/w", "/v"} {
		assert.Equal(b, []string{"new", "saved"}, b.listNames(dir))
		assert.Equal(b, "saved, and more", b.read(dir+"/saved"))
	}
}

// killedOwner checks that the next Open saves and cleans up a killed owner's sandboxes, and leaves a live owner's
// alone.
func killedOwner(e *env) {
	stateDir := testenv.TempDir(e)
	events := new(eventLog)
	other := e.openWith(e.T, sandbox.Config{StateDir: stateDir, OnEvent: events.add})
	var survivors []testSandbox
	for i := range e.scaled(1, 5) {
		b := e.createIn(other, sandbox.Spec{
			Name:        fmt.Sprint("other", i),
			Persistence: sandbox.Filesystem,
			Limits:      e.smallLimits(),
		})
		b.write("/mine", "untouched")
		survivors = append(survivors, b)
	}
	ids := e.crashOwner(ownerConfig{StateDir: stateDir, All: true}, survivors...)

	next := e.openWith(e.T, sandbox.Config{StateDir: stateDir, OnEvent: events.add})
	for _, r := range next.Recovered() {
		assert.True(e, r.Latest, "%+v", r)
	}
	// On a slow machine the other manager's own round may have been first.
	e.eventually("all is reclaimed", func() bool { return len(testenv.Leftovers(e, stateDir)) == 2*len(survivors) })
	outcomes := map[string]bool{}
	want := map[string]bool{"files[beside]": true, "[late]": true, "marked[]": true}
	if e.caps.Persistence == sandbox.Memory {
		want["memory[]"] = true
	}
	e.eventually("each is reported", func() bool { return len(events.ofKind(sandbox.EventRecovered)) >= len(want) })
	for _, event := range events.ofKind(sandbox.EventRecovered) {
		e.Log(event.Sandbox.Name, event.Err)
		outcomes[fmt.Sprint(event.Sandbox.Name, event.Sandbox.Volumes)] = event.Err == nil
	}
	assert.Equal(e, want, outcomes)
	for _, id := range ids {
		assert.Empty(e, testenv.HostLeftovers(id))
	}

	e.resume(next, "files", sandbox.Spec{}).assertLatest()
	marked := e.resume(next, "marked", sandbox.Spec{Mounts: []sandbox.Mount{{Path: "/late", Volume: "late"}}})
	assert.Contains(e, marked.listNames("/"), "unscanned")
	assert.Equal(e, "unsaved", marked.read("/late/file"))
	if want["memory[]"] {
		running, err := e.resume(next, "memory", sandbox.Spec{}).Processes(e.ctx)
		require.NoError(e, err)
		assert.Len(e, running, 1, "no file had changed, so its memory stands")
	}
	for _, b := range survivors {
		assert.Equal(e, "untouched", b.read("/mine"))
	}
}

// resumeAfterCrash checks that Resume recovers a killed owner's sandbox, in a manager that was open before the
// crash.
func resumeAfterCrash(e *env) {
	stateDir := testenv.TempDir(e)
	m := e.open(e.T, stateDir)
	e.crashOwner(ownerConfig{StateDir: stateDir})
	collected := make(chan error)
	go func() {
		_, err := m.Collect(e.ctx) // which races the resume to the same lease
		collected <- err
	}()
	e.resume(m, "files", sandbox.Spec{}).assertLatest()
	require.NoError(e, <-collected)
	e.eventually("only the resumed one is left", func() bool { return len(testenv.Leftovers(e, stateDir)) == 2 })
}

// killedEngine checks that a sandbox whose engine is killed keeps its latest files, or else its last save with an
// error.
func killedEngine(e *env) {
	b := e.create(sandbox.Spec{Persistence: sandbox.Filesystem, Limits: e.smallLimits()})
	b.write("/file", "saved")
	require.NoError(e, b.Pause(e.ctx))
	sb, err := e.manager.Resume(e.ctx, b.Info().Name, sandbox.Spec{})
	require.NoError(e, err)
	require.NoError(e, sb.Files().WriteFile(e.ctx, "/file", []byte("latest"), 0))
	processes := testenv.ProcessesOf(sb.Info().ID)
	switch {
	case e.Kill != nil:
		e.Kill(e.T, sb.Info().ID)
	case len(processes) == 0:
		require.NoError(e, sb.Close())
		testenv.Skip(e, "the engine has no process on this host; set Config.Kill")
	default:
		for _, pid := range processes[1:] {
			testenv.Kill(pid)
		}
	}
	<-sb.Done()
	assert.ErrorIs(e, sb.Err(), sandbox.ErrDead)
	want := "latest"
	if err := sb.Close(); err != nil {
		assert.False(e, sb.Info().Capabilities.Has(provider.DurableFiles), "its files outlive the engine, but: %v", err)
		assert.ErrorIs(e, err, sandbox.ErrNotSaved)
		want = "saved"
	}
	assert.Equal(e, want, e.resume(e.manager, b.Info().Name, sandbox.Spec{}).read("/file"))
}

// renamedProvider is a provider under another name.
type renamedProvider struct{ provider.Provider }

func (renamedProvider) Name() string { return "another" }

// shutdownWithoutTime checks that what a Shutdown had no time to save is recovered later, and is not deleted by a
// manager that lacks the engine.
func shutdownWithoutTime(e *env) {
	stateDir := testenv.TempDir(e)
	events := new(eventLog)
	volume := []sandbox.Mount{{Path: "/v", Volume: "hasty"}}
	otherManager, err := sandbox.Open(e.ctx, sandbox.Config{
		Providers: []provider.Provider{renamedProvider{e.Provider}},
		StateDir:  stateDir,
		CacheDir:  testenv.CacheDir(e),
	})
	require.NoError(e, err)
	defer otherManager.Close()
	m := e.openWith(e.T, sandbox.Config{StateDir: stateDir, VolumeInterval: 300 * time.Millisecond, OnEvent: events.add})
	b := e.createIn(m, sandbox.Spec{Mounts: volume, Limits: e.smallLimits()})
	b.write("/v/first", "first")
	require.NoError(e, b.Close())
	sb, err := m.Create(e.ctx, e.withDefaults(sandbox.Spec{
		Name:        "hasty",
		Persistence: sandbox.Filesystem,
		Mounts:      volume,
		Limits:      e.smallLimits(),
	}))
	require.NoError(e, err)
	b = testSandbox{sb, e, sb.Files()}
	b.write("/v/second", "second")
	saves := len(events.ofKind(sandbox.EventVolumesSaved))
	e.eventually("no snapshot has the tree that the volume lies on", func() bool {
		return len(events.ofKind(sandbox.EventVolumesSaved)) > saves+1
	})
	b.write("/file", "latest")
	ended, cancel := context.WithCancel(e.ctx)
	cancel()
	assert.ErrorIs(e, m.Shutdown(ended), sandbox.ErrNotSaved)

	_, err = otherManager.Collect(e.ctx)
	require.NoError(e, err)
	_, err = otherManager.Create(e.ctx, e.withDefaults(sandbox.Spec{Mounts: volume}))
	assert.ErrorIs(e, err, sandbox.ErrInUse, "it cannot save what was left")

	m = e.open(e.T, stateDir)
	require.Len(e, m.Recovered(), 1)
	assert.True(e, m.Recovered()[0].Latest, m.Recovered()[0].Err)
	b = e.resume(m, "hasty", sandbox.Spec{})
	assert.Equal(e, "latest", b.read("/file"))
	assert.Equal(e, []string{"first", "second"}, b.listNames("/v"))
}
