package core_test

import (
	"bytes"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/wasm"
	"github.com/sandbox/sandbox/workspace"
)

// A readFault stands in for the reading of one layer. It may call read.
type readFault func(layer int, w provider.TreeWriter, read func(provider.TreeWriter) error) error

// A faultyEngine is wasm, with faults that a test can turn on and off.
type faultyEngine struct {
	provider.Provider
	fault atomic.Pointer[readFault]
	// onMount and onClose, if set, come before the guest's own.
	onMount func() error
	onClose func()
	// salvageErr and reclaimErr, if set, are what those calls give.
	salvageErr, reclaimErr error
	// volatileRoot is what its guests declare.
	volatileRoot bool
	// last is atomic because a pool starts members in the background.
	last atomic.Pointer[faultyGuest]
}

type changesFunc func(context.Context, map[int]provider.TreeWriter) error

func (e *faultyEngine) read(ctx context.Context, layers map[int]provider.TreeWriter, changes changesFunc) error {
	fault := e.fault.Load()
	if fault == nil {
		return changes(ctx, layers)
	}
	for n, w := range layers {
		read := func(w provider.TreeWriter) error { return changes(ctx, map[int]provider.TreeWriter{n: w}) }
		if err := (*fault)(n, w, read); err != nil {
			return err
		}
	}
	return nil
}

func (e *faultyEngine) failLayer(failing int, err error) {
	e.fault.Store(new(readFault(func(layer int, w provider.TreeWriter, read func(provider.TreeWriter) error) error {
		if layer == failing {
			return err
		}
		return read(w)
	})))
}

func (e *faultyEngine) Start(ctx context.Context, cfg provider.Config) (provider.Instance, error) {
	guest, err := e.Provider.Start(ctx, cfg)
	if err != nil {
		return nil, err
	}
	faulty := &faultyGuest{Instance: guest, Saver: guest.(provider.Saver), engine: e}
	e.last.Store(faulty)
	return faulty, nil
}

func (e *faultyEngine) Salvage(ctx context.Context, id string, dirs provider.Dirs) (provider.Remains, error) {
	if e.salvageErr != nil {
		return nil, e.salvageErr
	}
	remains, err := e.Provider.(provider.Salvager).Salvage(ctx, id, dirs)
	return faultyRemains{remains, e}, err
}

func (e *faultyEngine) Reclaim(ctx context.Context, dirs provider.Dirs) error {
	return errors.Join(e.Provider.Reclaim(ctx, dirs), e.reclaimErr)
}

type faultyRemains struct {
	provider.Remains
	engine *faultyEngine
}

func (r faultyRemains) Changes(ctx context.Context, layers map[int]provider.TreeWriter) error {
	return r.engine.read(ctx, layers, r.Remains.Changes)
}

type faultyGuest struct {
	provider.Instance
	provider.Saver
	engine *faultyEngine
	cause  atomic.Pointer[error]
}

func (g *faultyGuest) Changes(ctx context.Context, layers map[int]provider.TreeWriter) error {
	return g.engine.read(ctx, layers, g.Saver.Changes)
}

func (g *faultyGuest) Mount(ctx context.Context, n int, m provider.Mount) error {
	if g.engine.onMount != nil {
		if err := g.engine.onMount(); err != nil {
			return err
		}
	}
	return g.Saver.Mount(ctx, n, m)
}

func (g *faultyGuest) Info() provider.Info {
	info := g.Instance.Info()
	info.VolatileRoot = g.engine.volatileRoot
	return info
}

func (g *faultyGuest) Close() error {
	if g.engine.onClose != nil {
		g.engine.onClose()
	}
	return g.Instance.Close()
}

func (g *faultyGuest) Err() error {
	if cause := g.cause.Load(); cause != nil {
		return *cause
	}
	return g.Instance.Err()
}

func (g *faultyGuest) die(cause error) {
	g.cause.Store(new(fmt.Errorf("%w: %w", provider.ErrDead, cause)))
	check(g.Instance.Close())
}

// A host is a manager over a faultyEngine.
type host struct {
	*sandbox.Manager
	t      *testing.T
	dir    string
	engine *faultyEngine
}

func newHost(t *testing.T, cfg sandbox.Config) host {
	if cfg.StateDir == "" {
		cfg.StateDir = testenv.TempDir(t)
	}
	engine := &faultyEngine{Provider: wasm.New(wasm.Options{})}
	cfg.Providers, cfg.DefaultImage = []sandbox.Provider{engine}, "testdata/hello.wasm"
	return host{open(t, cfg), t, cfg.StateDir, engine}
}

// crash returns a copy of the state directory as it is, in which no lock has a holder.
func (h host) crash() (stateDir string) {
	stateDir = testenv.TempDir(h.t)
	require.NoError(h.t, os.CopyFS(stateDir, os.DirFS(h.dir)))
	return stateDir
}

var withVolume = []sandbox.Mount{{Path: "/v", Volume: "data"}}

// create starts the sandbox "n", with the volume "data", and writes text to each.
func (h host) create(text string) sandbox.Sandbox {
	sb, err := h.Create(h.t.Context(), sandbox.Spec{Name: "n", Persistence: sandbox.Filesystem, Mounts: withVolume})
	require.NoError(h.t, err)
	h.write(sb, text, "/file", "/v/file")
	return sb
}

func (h host) resume() sandbox.Sandbox {
	h.t.Helper()
	sb, err := h.Resume(h.t.Context(), "n", sandbox.Spec{})
	require.NoError(h.t, err)
	return sb
}

func (h host) write(sb sandbox.Sandbox, text string, paths ...string) {
	for _, path := range paths {
		require.NoError(h.t, sb.Files().WriteFile(h.t.Context(), path, []byte(text), 0))
	}
}

// read gives "" for a file that is absent.
func (h host) read(sb sandbox.Sandbox, paths ...string) (texts []string) {
	for _, path := range paths {
		data, _ := sb.Files().ReadFile(h.t.Context(), path)
		texts = append(texts, string(data))
	}
	return texts
}

func (h host) remains() []sandbox.Remains { return must(h.Unsaved(h.t.Context())) }

func leaseFile(t *testing.T, stateDir, name string) string {
	found := must(filepath.Glob(filepath.Join(stateDir, "sandboxes", "*", name)))
	require.Len(t, found, 1)
	return found[0]
}

func TestFilesAreSalvagedAfterARestart(t *testing.T) {
	h := newHost(t, sandbox.Config{})
	h.create("latest")
	dir := h.crash()
	journal := leaseFile(t, dir, "journal.json")
	check(os.WriteFile(journal, bytes.Replace(must(os.ReadFile(journal)), []byte(hostfs.BootID()), []byte("another"), 1),
		0o600))

	h = newHost(t, sandbox.Config{StateDir: dir})
	require.Len(t, h.Recovered(), 1)
	assert.True(t, h.Recovered()[0].Latest)
	sb := h.resume()
	assert.Equal(t, []string{"latest", "latest"}, h.read(sb, "/file", "/v/file"))
	require.Len(t, sb.Info().Losses, 2)
	assert.Contains(t, sb.Info().Losses[0], "not synced")
}

func TestATornNoteCostsNoFile(t *testing.T) {
	first := newHost(t, sandbox.Config{})
	first.create("latest")
	for _, name := range []string{"record.json", "listing.json", "journal.json", "journal-copy.json"} {
		for _, torn := range []string{"", "{\"ver\x00\x00"} {
			dir := first.crash()
			check(os.WriteFile(leaseFile(t, dir, name), []byte(torn), 0o600))
			h := newHost(t, sandbox.Config{StateDir: dir})
			sb := h.resume()
			assert.Equal(t, []string{"latest", "latest"}, h.read(sb, "/file", "/v/file"), name)
			assert.Empty(t, sb.Info().Losses, name)
		}
	}

	dir := first.crash()
	for _, name := range []string{"journal.json", "journal-copy.json"} {
		check(os.Truncate(leaseFile(t, dir, name), 0))
	}
	h := newHost(t, sandbox.Config{StateDir: dir})
	assert.Len(t, h.resume().Info().Losses, 2)
	copied := t.TempDir()
	require.NoError(t, h.CopyUnsaved(t.Context(), h.remains()[0].ID, copied))
	assert.FileExists(t, copied+"/file")
	assert.FileExists(t, copied+"/mount-1/file")
}

func TestANameWhoseSandboxLeftNothingSaysSo(t *testing.T) {
	h := newHost(t, sandbox.Config{})
	h.create("lost")
	dir := h.crash()
	check(hostfs.Empty(filepath.Join(dir, "sandboxes")))

	h = newHost(t, sandbox.Config{StateDir: dir})
	sb := must(h.Create(t.Context(), sandbox.Spec{}))
	require.NoError(t, sb.Mount(t.Context(), withVolume[0]))
	require.Len(t, sb.Info().Losses, 1)
	assert.Contains(t, sb.Info().Losses[0], `volume "data" went back to its save of 2`)
	require.NoError(t, sb.Close())

	sb = h.resume()
	require.Len(t, sb.Info().Losses, 1, "the volume's user has been told")
	assert.Contains(t, sb.Info().Losses[0], `sandbox "n" went back`)
	require.NoError(t, sb.Close())
	assert.Empty(t, h.resume().Info().Losses)
}

func TestASecretCostsOnlyTheFilesThatHoldIt(t *testing.T) {
	const password = "dummy-password-1234"
	h := newHost(t, sandbox.Config{})
	sb := h.create("latest")
	source := egress.Func(func(context.Context) (string, error) { return password, nil })
	must(sb.Exec(t.Context(), sandbox.Cmd{Args: []string{"hello"}, Secrets: map[string]egress.Source{"PASSWORD": source}}))
	assertNowhere := func(dir string) {
		check(filepath.WalkDir(dir, func(path string, _ fs.DirEntry, err error) error {
			data, _ := os.ReadFile(path)
			assert.NotContains(t, path+string(data), password, path)
			return err
		}))
	}
	assertNowhere(h.dir)
	h.write(sb, "login "+password, "/history")
	h.write(sb, base64.StdEncoding.EncodeToString([]byte("user:"+password)), "/v/auth")
	h.write(sb, "", "/named-"+password)
	dir := h.crash()
	assert.ErrorIs(t, sb.Close(), sandbox.ErrSecret)

	h = newHost(t, sandbox.Config{StateDir: dir})
	assert.ErrorIs(t, h.Recovered()[0].Err, sandbox.ErrSecret)
	sb = h.resume()
	assert.Equal(t, []string{"latest", "latest", "", ""}, h.read(sb, "/file", "/v/file", "/history", "/v/auth"))
	assert.Regexp(t, `"/history".*\n.*"/named-\*\*\*".*\n.*"/v/auth"`, strings.Join(sb.Info().Losses, "\n"))
	assertNowhere(dir)
}

func TestRemainsAreTriedAgainAtTheNextUse(t *testing.T) {
	h := newHost(t, sandbox.Config{})
	require.NoError(t, h.create("saved").Close())
	sb := h.resume()
	h.write(sb, "first", "/file", "/v/file")
	h.engine.failLayer(0, syscall.EIO)
	assert.ErrorIs(t, sb.Close(), sandbox.ErrNotSaved)
	listed := must(h.List(t.Context(), nil))[0]
	require.Len(t, listed.Losses, 1, "the volume was saved")
	assert.Contains(t, listed.Losses[0], "input/output error")
	assert.Equal(t, h.remains()[0].Dir, listed.Unsaved)

	sb = h.resume()
	assert.Equal(t, []string{"saved", "first"}, h.read(sb, "/file", "/v/file"))
	assert.Equal(t, listed.Losses, sb.Info().Losses)
	h.write(sb, "second", "/file")
	assert.ErrorIs(t, sb.Close(), sandbox.ErrNotSaved)
	require.Len(t, h.remains(), 2)

	// The remains lie on a checkout, which must stay the very same.
	lower := must(filepath.Glob(h.dir + "/namespaces/*/checkouts/*/fs/file"))
	require.Len(t, lower, 3, "the name's first save, and two of the volume's")
	for _, file := range lower {
		check(os.Chtimes(filepath.Dir(filepath.Dir(file)), time.Time{}, time.Now().AddDate(0, -2, 0)))
	}
	must(h.Collect(t.Context()))
	assert.Equal(t, lower, must(filepath.Glob(h.dir+"/namespaces/*/checkouts/*/fs/file")))

	h = newHost(t, sandbox.Config{StateDir: h.dir})
	sb = h.resume()
	assert.Equal(t, []string{"second"}, h.read(sb, "/file"))
	assert.Empty(t, sb.Info().Losses)
	require.NoError(t, sb.Close())

	sb = h.resume()
	assert.Equal(t, []string{"second"}, h.read(sb, "/file"), "older remains never replace a newer save")
	require.NoError(t, sb.Close())
	require.Len(t, h.remains(), 1)
	copied := t.TempDir()
	require.NoError(t, h.CopyUnsaved(t.Context(), h.remains()[0].ID, copied))
	assert.Equal(t, "first", string(must(os.ReadFile(copied+"/file"))))
	assert.ErrorIs(t, h.CopyUnsaved(t.Context(), h.remains()[0].ID, copied), sandbox.ErrInvalid)
	assert.ErrorIs(t, must(h.In("other")).RemoveUnsaved(t.Context(), h.remains()[0].ID), sandbox.ErrNotFound)

	require.NoError(t, errors.Join(h.Remove(t.Context(), "n"), h.RemoveVolume(t.Context(), "data")))
	must(h.Collect(t.Context()))
	assert.Empty(t, must(filepath.Glob(h.dir+"/unsaved/*")))
	assert.Empty(t, must(filepath.Glob(h.dir+"/namespaces/*/checkouts/*")))
}

func TestRemainsAreBounded(t *testing.T) {
	h := newHost(t, sandbox.Config{MaxUnsaved: 40 << 20})
	require.NoError(t, h.create("saved").Close())
	h.engine.failLayer(0, syscall.EIO)
	var ids []string
	for range 4 {
		sb := h.resume()
		ids = append(ids, sb.Info().ID)
		assert.ErrorIs(t, sb.Close(), sandbox.ErrNotSaved)
	}
	remains := h.remains()
	require.Len(t, remains, 2)
	assert.Equal(t, ids[2:], []string{remains[0].ID, remains[1].ID})
}

func TestACopyOfRemainsLeavesOutSecrets(t *testing.T) {
	h := newHost(t, sandbox.Config{})
	sb := h.create("wanted")
	source := egress.Func(func(context.Context) (string, error) { return "dummy-password", nil })
	must(sb.Exec(t.Context(), sandbox.Cmd{Args: []string{"hello"}, Secrets: map[string]egress.Source{"PASSWORD": source}}))
	h.write(sb, "dummy-password", "/history")
	h.engine.failLayer(0, syscall.EIO)
	assert.ErrorIs(t, sb.Close(), sandbox.ErrNotSaved)

	h.engine.fault.Store(nil)
	copied := t.TempDir()
	assert.ErrorIs(t, h.CopyUnsaved(t.Context(), h.remains()[0].ID, copied), sandbox.ErrSecret)
	assert.FileExists(t, copied+"/file")
	assert.NoFileExists(t, copied+"/history")
}

func TestRemainsOfVersion1CanBeCopied(t *testing.T) {
	dir := testenv.TempDir(t)
	require.NoError(t, newHost(t, sandbox.Config{StateDir: dir}).Close())
	work := must(filepath.Glob("testdata/v1/state/sandboxes/*/work"))[0]
	require.NoError(t, os.CopyFS(filepath.Join(dir, "unsaved", "in-default+sandbox-!my!_name"), os.DirFS(work)))

	h := newHost(t, sandbox.Config{StateDir: dir})
	require.Len(t, h.remains(), 1)
	assert.Equal(t, "My.name", h.remains()[0].Name)
	copied := t.TempDir()
	require.NoError(t, h.CopyUnsaved(t.Context(), h.remains()[0].ID, copied))
	assert.Equal(t, "never saved", string(must(os.ReadFile(copied+"/file"))))
}

// breakingOff passes on a part of one file, and then takes that back, as a walker does after an I/O error.
type breakingOff struct {
	provider.TreeWriter
	path, current string
}

func (b *breakingOff) Entry(e provider.Entry) error {
	b.current = e.Path
	return b.TreeWriter.Entry(e)
}

func (b *breakingOff) Data(p []byte) error {
	if b.current != b.path {
		return b.TreeWriter.Data(p)
	}
	return errors.Join(b.TreeWriter.Data(p[:1]), b.TreeWriter.Entry(provider.Entry{Path: b.path, Omitted: syscall.EIO}))
}

func TestAFileThatCannotBeReadIsNamedAndNeverCutShort(t *testing.T) {
	h := newHost(t, sandbox.Config{})
	require.NoError(t, h.create("saved").Close())
	sb := h.resume()
	h.write(sb, "latest", "/file", "/other")
	h.engine.fault.Store(new(readFault(func(_ int, w provider.TreeWriter, read func(provider.TreeWriter) error) error {
		return read(&breakingOff{TreeWriter: w, path: "file"})
	})))
	_, err := sb.Snapshot(t.Context(), sandbox.SnapshotOptions{})
	assert.ErrorIs(t, err, syscall.EIO)
	assert.ErrorIs(t, sb.Close(), sandbox.ErrNotSaved)

	copied := t.TempDir()
	assert.ErrorIs(t, h.CopyUnsaved(t.Context(), h.remains()[0].ID, copied), syscall.EIO)
	assert.NoFileExists(t, copied+"/file")
	assert.FileExists(t, copied+"/other")

	h.engine.fault.Store(nil)
	sb = h.resume()
	assert.Equal(t, []string{"saved", "latest"}, h.read(sb, "/file", "/other"))
	assert.Equal(t, []string{`the save of sandbox "n" left out "/file": input/output error`}, sb.Info().Losses)
}

func TestAVolumeKeepsItsLastGoodVersionOfAFileThatCannotBeRead(t *testing.T) {
	var saves atomic.Int32
	h := newHost(t, sandbox.Config{VolumeInterval: 20 * time.Millisecond, OnEvent: countSaves(&saves)})
	sb := h.create("saved")
	awaitSave(t, &saves)
	h.engine.fault.Store(new(readFault(func(_ int, w provider.TreeWriter, read func(provider.TreeWriter) error) error {
		return read(&breakingOff{TreeWriter: w, path: "file"})
	})))
	h.write(sb, "latest", "/v/file", "/v/other")
	assert.ErrorIs(t, sb.Close(), syscall.EIO)
	h.engine.fault.Store(nil)
	assert.Equal(t, []string{"saved", "latest"}, h.read(h.resume(), "/v/file", "/v/other"))
}

func countSaves(saves *atomic.Int32) func(sandbox.Event) {
	return func(e sandbox.Event) {
		if e.Kind == sandbox.EventVolumesSaved {
			saves.Add(1)
		}
	}
}

// awaitSave waits for a periodic save that begins after the call.
func awaitSave(t *testing.T, saves *atomic.Int32) {
	before := saves.Load()
	require.Eventually(t, func() bool { return saves.Load() > before+1 }, time.Minute, time.Millisecond)
}

func TestASandboxThatRunsOutOfMemoryKeepsItsFiles(t *testing.T) {
	h := newHost(t, sandbox.Config{})
	sb := h.create("latest")
	h.engine.last.Load().die(provider.ErrOutOfMemory)
	_, err := sb.Exec(t.Context(), sandbox.Cmd{Args: []string{"hello"}})
	assert.ErrorIs(t, err, sandbox.ErrOutOfMemory)
	require.NoError(t, sb.Close())
	assert.ErrorIs(t, sb.Err(), sandbox.ErrOutOfMemory)
	sb = h.resume()
	assert.Equal(t, []string{"latest", "latest"}, h.read(sb, "/file", "/v/file"))
	assert.Empty(t, sb.Info().Losses)
}

func TestAVolatileRootIsSavedPeriodicallyAndCostsNoMount(t *testing.T) {
	var saves atomic.Int32
	h := newHost(t, sandbox.Config{VolumeInterval: 20 * time.Millisecond, OnEvent: countSaves(&saves)})
	h.engine.volatileRoot = true
	sb := must(h.Create(t.Context(), sandbox.Spec{Mounts: []sandbox.Mount{{Path: "/m"}}}))
	require.NoError(t, sb.SetPersistence(t.Context(), sandbox.Filesystem, "n"))
	h.write(sb, "saved", "/file")
	awaitSave(t, &saves)

	h.engine.failLayer(0, provider.ErrNothingLeft)
	h.write(sb, "latest", "/file", "/m/file")
	h.engine.last.Load().die(errors.New("it was killed"))
	<-sb.Done()
	assert.ErrorIs(t, sb.Close(), sandbox.ErrNotSaved)
	h.engine.fault.Store(nil)
	sb = h.resume()
	assert.Equal(t, []string{"saved", "latest"}, h.read(sb, "/file", "/m/file"))
	assert.Len(t, sb.Info().Losses, 1)
}

func TestAMountIsJournaledBeforeTheGuestHasIt(t *testing.T) {
	h := newHost(t, sandbox.Config{})
	sb := h.create("latest")
	late := sandbox.Mount{Path: "/late", Volume: "late"}
	var dir string
	h.engine.onMount = func() error {
		dir = h.crash()
		return errors.New("it cannot mount")
	}
	require.Error(t, sb.Mount(t.Context(), late))
	h.engine.onMount = nil
	other := must(h.Create(t.Context(), sandbox.Spec{Mounts: []sandbox.Mount{late}}))
	assert.Empty(t, other.Info().Losses)

	h = newHost(t, sandbox.Config{StateDir: dir})
	require.Len(t, h.Recovered(), 1)
	assert.Equal(t, []string{"data", "late"}, h.Recovered()[0].Volumes)
	assert.Equal(t, []string{"latest", "latest"}, h.read(h.resume(), "/file", "/v/file"))
}

func TestShutdownReturnsWithItsContextAndLosesNothing(t *testing.T) {
	h := newHost(t, sandbox.Config{})
	sb := h.create("latest")
	ctx, cancel := context.WithCancel(t.Context())
	stall := make(chan struct{})
	h.engine.onClose = func() { <-stall }
	h.engine.fault.Store(new(readFault(func(int, provider.TreeWriter, func(provider.TreeWriter) error) error {
		cancel()
		<-stall
		return context.Canceled
	})))
	err := h.Shutdown(ctx)
	assert.ErrorIs(t, err, sandbox.ErrNotSaved)
	assert.ErrorIs(t, err, context.Canceled)

	afterExit := newHost(t, sandbox.Config{StateDir: h.crash()})
	assert.Equal(t, []string{"latest", "latest"}, afterExit.read(afterExit.resume(), "/file", "/v/file"))

	close(stall)
	next := newHost(t, sandbox.Config{StateDir: h.dir})
	require.Len(t, next.Recovered(), 1)
	assert.Equal(t, []string{"latest", "latest"}, next.read(next.resume(), "/file", "/v/file"))
	<-sb.Done()
}

func TestANameKeepsItsWorkspacesCapture(t *testing.T) {
	h := newHost(t, sandbox.Config{})
	expireAll := func() {
		for _, manifest := range must(filepath.Glob(h.dir + "/namespaces/*/manifests/*")) {
			check(os.Chtimes(manifest, time.Time{}, time.Now().AddDate(-1, 0, 0)))
		}
		must(h.Collect(t.Context()))
	}
	checkout := testenv.TempDir(t)
	check(os.WriteFile(checkout+"/a", []byte("one"), 0o600))
	sb := h.create("")
	captured := must(sb.MountWorkspace(t.Context(), checkout, workspace.Options{})).Snapshot()
	expireAll() // while no save has the workspace yet
	require.NoError(t, sb.Close())
	expireAll()

	sb = h.resume()
	assert.Equal(t, captured, must(sb.Workspace(t.Context())).Snapshot())
	require.NoError(t, errors.Join(sb.Close(), h.Remove(t.Context(), "n")))
	expireAll()
	_, err := must(h.Snapshots()).Get(t.Context(), captured)
	assert.ErrorIs(t, err, sandbox.ErrNotFound)
}

func (g *faultyGuest) OpenEgress(ctx context.Context, gateway provider.Gateway) error {
	return g.Instance.(provider.Networker).OpenEgress(ctx, gateway)
}
