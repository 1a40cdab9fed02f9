package core_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/snapshot"
)

func (h host) kill(sb sandbox.Sandbox) {
	h.engine.last.Load().die(errors.New("the engine was killed"))
	<-sb.Done()
}

// breakFile has each layer's "file" fail to be read.
func (h host) breakFile() {
	h.engine.fault.Store(new(readFault(func(_ int, w provider.TreeWriter, read func(provider.TreeWriter) error) error {
		return read(&breakingOff{TreeWriter: w, path: "file"})
	})))
}

func TestASalvageThatLacksAProgramKeepsTheFiles(t *testing.T) {
	h := newHost(t, sandbox.Config{})
	sb := h.create("latest")
	h.engine.salvageErr = fmt.Errorf("start the agent: %w", fs.ErrNotExist)
	h.kill(sb)
	assert.ErrorIs(t, sb.Close(), sandbox.ErrNotSaved)
	h.engine.salvageErr = nil
	assert.Equal(t, []string{"latest", "latest"}, h.read(h.resume(), "/file", "/v/file"))
}

func TestKeptFilesOutlastAFailedRelease(t *testing.T) {
	h := newHost(t, sandbox.Config{})
	sb := must(h.Create(t.Context(), sandbox.Spec{KeepFiles: true}))
	h.write(sb, "latest", "/file")
	h.engine.reclaimErr = syscall.EBUSY
	h.kill(sb)
	assert.ErrorIs(t, sb.Close(), syscall.EBUSY)

	h = newHost(t, sandbox.Config{StateDir: h.dir})
	require.Len(t, h.Recovered(), 1)
	sb = must(h.Resume(t.Context(), h.Recovered()[0].Name, sandbox.Spec{}))
	assert.Equal(t, []string{"latest"}, h.read(sb, "/file"))
}

func TestFilesThatASaveLeftOutOutlastACrashBeforeTheRelease(t *testing.T) {
	h := newHost(t, sandbox.Config{})
	sb := h.create("latest")
	h.breakFile()
	var dir string
	h.engine.onClose = func() { dir = h.crash() }
	assert.ErrorIs(t, sb.Pause(t.Context()), sandbox.ErrNotSaved)

	h = newHost(t, sandbox.Config{StateDir: dir})
	assert.Equal(t, []string{"latest", "latest"}, h.read(h.resume(), "/file", "/v/file"))
}

func TestARollbackDropsNoFileOfAVolume(t *testing.T) {
	h := newHost(t, sandbox.Config{})
	sb := h.create("latest")
	id := must(sb.Snapshot(t.Context(), sandbox.SnapshotOptions{}))
	h.breakFile()
	_, err := sb.Rollback(t.Context(), id)
	assert.ErrorIs(t, err, sandbox.ErrNotSaved)
	h.engine.fault.Store(nil)
	assert.Equal(t, []string{"latest"}, h.read(must(sb.Rollback(t.Context(), id)), "/v/file"))
}

func TestASecretThatASalvageFoundStaysOutOfItsRetry(t *testing.T) {
	const token = "dummy-token-123456"
	h := newHost(t, sandbox.Config{})
	source := egress.Func(func(context.Context) (string, error) { return token, nil })
	policy := egress.Policy{Secrets: []egress.Secret{{Name: "TOKEN", Source: source, For: []string{"api.test"}}}}
	sb := must(h.Create(t.Context(), sandbox.Spec{Name: "n", Persistence: sandbox.Filesystem}))
	require.NoError(t, sb.SetEgress(t.Context(), policy))
	h.write(sb, token, "/history")
	h.write(sb, "wanted", "/file")
	reads := 0
	h.engine.fault.Store(new(readFault(func(_ int, w provider.TreeWriter, read func(provider.TreeWriter) error) error {
		reads++
		if reads > 1 {
			return syscall.EIO
		}
		return read(w)
	})))
	h.kill(sb)
	assert.ErrorContains(t, sb.Close(), "perhaps with a secret")

	h = newHost(t, sandbox.Config{StateDir: h.dir})
	assert.Equal(t, []string{"wanted", ""}, h.read(h.resume(), "/file", "/history"))
}

func TestOneTenantsRemainsDoNotPushOutAnothers(t *testing.T) {
	h := newHost(t, sandbox.Config{MaxUnsaved: 56 << 20})
	other := h
	other.Manager = must(h.In("other"))
	require.NoError(t, errors.Join(h.create("saved").Close(), other.create("saved").Close()))
	h.engine.failLayer(0, syscall.EIO)
	for _, tenant := range []host{other, h, h, h, h} {
		assert.ErrorIs(t, tenant.resume().Close(), sandbox.ErrNotSaved)
	}
	assert.Len(t, other.remains(), 1)
	assert.Len(t, h.remains(), 2)
}

func TestHardLinksOrManyNamesCostOnlyTheirOwnPart(t *testing.T) {
	for name, fill := range map[string]func(sandbox.Files, string) error{
		"links": func(files sandbox.Files, path string) error {
			return files.Link(t.Context(), "/project/junk/large", path)
		},
		"names": func(files sandbox.Files, path string) error { return files.WriteFile(t.Context(), path, nil, 0) },
	} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t, sandbox.Config{Snapshots: snapshot.Options{MaxSize: 1 << 20}})
			sb := h.create("latest")
			h.write(sb, "latest", "/project/file")
			h.write(sb, strings.Repeat("x", 20<<10), "/project/junk/large")
			for i := range map[string]int{"links": 100, "names": 300}[name] {
				require.NoError(t, fill(sb.Files(), fmt.Sprint("/project/junk/n", i)))
			}
			assert.ErrorContains(t, sb.Close(), "left out \"/project/junk")
			assert.Equal(t, []string{"latest", "latest"}, h.read(h.resume(), "/file", "/project/file"))
		})
	}
}

func TestAMemberFromAnotherNamespaceCanBeSalvaged(t *testing.T) {
	h := newHost(t, sandbox.Config{})
	seed := t.TempDir()
	check(os.WriteFile(filepath.Join(seed, "old"), []byte("seed"), 0o644))
	taken := must(must(h.Snapshots()).Save(t.Context(), seed, snapshot.SaveOptions{}))
	spec := sandbox.Spec{KeepFiles: true, Mounts: []sandbox.Mount{{Path: "/m", Snapshot: taken}}}
	pool := must(h.NewPool(t.Context(), sandbox.PoolConfig{Spec: spec, Max: 1}))
	sb := must(pool.Claim(t.Context(), sandbox.Claim{Namespace: "tenant"}))
	require.NoError(t, pool.Close())
	h.write(sb, "latest", "/m/new")

	h = newHost(t, sandbox.Config{StateDir: h.crash()})
	require.Len(t, h.Recovered(), 1)
	require.NoError(t, h.Recovered()[0].Err)
	sb = must(must(h.In("tenant")).Resume(t.Context(), h.Recovered()[0].Name, sandbox.Spec{}))
	assert.Equal(t, []string{"seed", "latest"}, h.read(sb, "/m/old", "/m/new"))
}

func TestARestartKeepsWhatKeepAskedFor(t *testing.T) {
	h := newHost(t, sandbox.Config{})
	sb := must(h.Create(t.Context(), sandbox.Spec{}))
	require.NoError(t, sb.Keep(t.Context(), sandbox.KeepOptions{Filesystem: true, AtClose: true}))
	h.write(sb, "latest", "/file")
	h.kill(sb)
	sb = must(sb.Restart(t.Context()))
	require.NoError(t, sb.Close())
	sb = must(h.Resume(t.Context(), sb.Info().Name, sandbox.Spec{}))
	assert.Equal(t, []string{"latest"}, h.read(sb, "/file"))
}

func TestAFailedKeepStillKeepsAtClose(t *testing.T) {
	h := newHost(t, sandbox.Config{})
	sb := must(h.Create(t.Context(), sandbox.Spec{KeepFiles: true}))
	h.write(sb, "latest", "/file")
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	assert.ErrorIs(t, sb.Keep(cancelled, sandbox.KeepOptions{AtClose: true}), context.Canceled)
	require.NoError(t, sb.Close())
	sb = must(h.Resume(t.Context(), sb.Info().Name, sandbox.Spec{}))
	assert.Equal(t, []string{"latest"}, h.read(sb, "/file"))
}

func TestARollbackDoesNotBringBackWhatWasReset(t *testing.T) {
	h := newHost(t, sandbox.Config{})
	sb := must(h.Create(t.Context(), sandbox.Spec{Dir: "/old"}))
	id := must(sb.Snapshot(t.Context(), sandbox.SnapshotOptions{}))
	sb = must(h.Create(t.Context(), sandbox.Spec{From: id, Reset: sandbox.ResetDir}))
	assert.Equal(t, "/", must(sb.Rollback(t.Context(), id)).Info().Dir)
}

func TestALostRootDoesNotPassForALeaseWithNoFiles(t *testing.T) {
	h := newHost(t, sandbox.Config{})
	sb := h.create("latest")
	reads := 0
	h.engine.fault.Store(new(readFault(func(int, provider.TreeWriter, func(provider.TreeWriter) error) error {
		reads++
		if reads == 1 {
			return provider.ErrNothingLeft
		}
		return syscall.EIO
	})))
	h.kill(sb)
	assert.ErrorIs(t, sb.Close(), sandbox.ErrNotSaved)
	assert.Len(t, h.remains(), 1)
}

// damageWriterMarks overwrites with zeros each record of which sandbox has a name.
func damageWriterMarks(t *testing.T, stateDir string) {
	marks := 0
	require.NoError(t, filepath.WalkDir(stateDir, func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, ".writer") {
			return err
		}
		marks++
		return os.WriteFile(path, make([]byte, 150), 0o600)
	}))
	require.NotZero(t, marks)
}

func TestADamagedWriterMarkCostsNoFile(t *testing.T) {
	h := newHost(t, sandbox.Config{})
	sb := h.create("latest")
	crashed := h.crash()
	damageWriterMarks(t, h.dir)
	require.NoError(t, sb.Close())
	damageWriterMarks(t, crashed)

	for _, h := range []host{h, newHost(t, sandbox.Config{StateDir: crashed})} {
		sb := h.resume()
		assert.Equal(t, []string{"latest", "latest"}, h.read(sb, "/file", "/v/file"))
		assert.Empty(t, sb.Info().Losses)
	}
}

func TestADamagedWriterMarkWithoutItsSandboxIsReportedAsALoss(t *testing.T) {
	h := newHost(t, sandbox.Config{})
	require.NoError(t, h.create("saved").Close())
	h.resume()
	crashed := h.crash()
	damageWriterMarks(t, crashed)
	require.NoError(t, os.RemoveAll(filepath.Join(crashed, "sandboxes")))

	h = newHost(t, sandbox.Config{StateDir: crashed})
	sb := h.resume()
	assert.Equal(t, []string{"saved", "saved"}, h.read(sb, "/file", "/v/file"))
	assert.Contains(t, strings.Join(sb.Info().Losses, "\n"), "is damaged")
}
