package auto_test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gocloud.dev/blob/memblob"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/auto"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/snapshot"
	"github.com/sandbox/sandbox/snapshot/cloud"
)

// allEngines is a manager that has every local engine, with an empty image for Linux and another for wasm.
type allEngines struct {
	*testing.T
	*sandbox.Manager
	store       *snapshot.Store
	linux, wasm string
}

func openAllEngines(t *testing.T, cfg sandbox.Config) allEngines {
	testenv.NeedRoot(t)
	t.Setenv("PATH", filepath.Dir(testenv.Tool(t, "runsc"))+":"+os.Getenv("PATH"))
	cfg.Providers, cfg.StateDir, cfg.CacheDir = auto.Providers(), testenv.TempDir(t), testenv.CacheDir(t)
	m, err := sandbox.Open(t.Context(), cfg)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, m.Close()) })
	store, err := m.Snapshots()
	require.NoError(t, err)
	// A module whose _start does nothing.
	const idle = "\x00asm\x01\x00\x00\x00\x01\x04\x01\x60\x00\x00\x03\x02\x01\x00" +
		"\x07\x0a\x01\x06_start\x00\x00\x0a\x04\x01\x02\x00\x0b"
	module := filepath.Join(t.TempDir(), "idle.wasm")
	require.NoError(t, os.WriteFile(module, []byte(idle), 0o644))
	return allEngines{t, m, store, "dir:" + t.TempDir(), module}
}

// linuxEngines names the engines that run Linux. Firecracker is among them only under `make test-firecracker`.
func linuxEngines() []string {
	if os.Getenv("SANDBOX_TEST_FIRECRACKER") != "" {
		return []string{"runc", "gvisor", "firecracker"}
	}
	return []string{"runc", "gvisor"}
}

func (t allEngines) create(engine string, spec sandbox.Spec) sandbox.Sandbox {
	spec.Provider, spec.Isolation = engine, sandbox.Container|sandbox.UserKernel|sandbox.MicroVM|sandbox.Wasm
	spec.Image = t.linux
	if engine == "wasm" {
		spec.Image = t.wasm
	}
	sb, err := t.Create(t.Context(), spec)
	require.NoError(t, err)
	return sb
}

func (t allEngines) snapshot(sb sandbox.Sandbox, dir string) snapshot.ID {
	id, err := sb.Snapshot(t.Context(), sandbox.SnapshotOptions{Dir: dir})
	require.NoError(t, err)
	require.NoError(t, sb.Close())
	return id
}

// fileView is a file as a guest shows it. The saved time may differ from modTime by up to slack.
type fileView struct {
	text    string
	modTime time.Time
	slack   time.Duration
}

func (t allEngines) assertSame(before, after []fileView, engine string) {
	require.Len(t, after, len(before), "on %s", engine)
	for i, was := range before {
		assert.Equal(t, was.text, after[i].text, "on %s", engine)
		assert.WithinDuration(t, was.modTime, after[i].modTime, was.slack, "%s on %s", was.text, engine)
	}
}

// describeTree describes each file under dir, as the guest shows it.
func (t allEngines) describeTree(sb sandbox.Sandbox, dir string) (lines []fileView) {
	var slack time.Duration
	if sb.Info().Provider == "gvisor" { // which does not declare exact metadata, and has a clock of its own
		slack = time.Second
	}
	list, err := sb.Files().List(t.Context(), dir)
	require.NoError(t, err)
	for _, info := range list {
		path := dir + "/" + info.Name
		var contents []byte
		if info.Mode.IsDir() {
			lines = append(lines, t.describeTree(sb, path)...)
		} else if info.Mode.IsRegular() {
			contents, err = sb.Files().ReadFile(t.Context(), path)
			require.NoError(t, err)
		}
		text := fmt.Sprintf("%q %v %x %s", path, info.Mode, sha256.Sum256(contents), info.LinkTarget)
		lines = append(lines, fileView{text, info.ModTime, slack})
	}
	return lines
}

func TestADirectoryMakesTheTrip(tt *testing.T) {
	t, source := openAllEngines(tt, sandbox.Config{}), tt.TempDir()
	require.NoError(t, errors.Join(
		os.Mkdir(source+"/dir", 0o750), os.WriteFile(source+"/dir/large", bytes.Repeat([]byte("0123456789"), 100_000), 0o755),
		os.WriteFile(source+"/caf\xe9", nil, 0o400), os.Symlink("../nowhere", source+"/dir/link"),
		os.Link(source+"/dir/large", source+"/twin"),
		os.Chown(source+"/dir", 1234, 1234), unix.Setxattr(source+"/dir", "user.note", []byte("kept"), 0)))
	first, err := t.store.Save(t.Context(), source, snapshot.SaveOptions{})
	require.NoError(t, err)

	id, seen, added := first, []fileView(nil), []snapshot.Change(nil)
	for _, engine := range append(linuxEngines(), "wasm", "runc") {
		sb := t.create(engine, sandbox.Spec{Mounts: []sandbox.Mount{{Snapshot: id, Path: "/p"}}})
		if seen != nil {
			t.assertSame(seen, t.describeTree(sb, "/p"), engine)
		}
		stamp := fmt.Sprint("dir/", len(added), "-", engine)
		require.NoError(t, sb.Files().WriteFile(t.Context(), "/p/"+stamp, []byte(engine), 0))
		seen, added = t.describeTree(sb, "/p"), append(added, snapshot.Change{Path: stamp, Op: snapshot.Added})
		id = t.snapshot(sb, "/p")
	}
	changes, err := t.store.Diff(t.Context(), first, id)
	require.NoError(t, err)
	assert.Equal(t, added, changes)
}

func TestAFilesystemMakesTheTrip(tt *testing.T) {
	t := openAllEngines(tt, sandbox.Config{})
	engines := append(linuxEngines(), "runc")
	for i := range engines {
		require.NoError(t,
			os.MkdirAll(filepath.Join(strings.TrimPrefix(t.linux, "dir:"), "d", fmt.Sprint(i), "inner"), 0o755))
	}
	var id snapshot.ID
	var seen []fileView
	for i, engine := range engines {
		sb := t.create(engine, sandbox.Spec{From: id})
		if seen != nil {
			t.assertSame(seen, slices.Concat(t.describeTree(sb, "/d"), t.describeTree(sb, "/tmp")), engine)
		}
		files, dir := sb.Files(), fmt.Sprint("/d/", i)
		require.NoError(t,
			errors.Join(files.RemoveAll(t.Context(), dir), files.WriteFile(t.Context(), "/tmp/"+engine, []byte(dir), 0)))
		if i%2 == 1 {
			require.NoError(t, files.WriteFile(t.Context(), dir+"/fresh", nil, 0))
		}
		seen = slices.Concat(t.describeTree(sb, "/d"), t.describeTree(sb, "/tmp"))
		id = t.snapshot(sb, "")
	}
}

// A watchedBucket records which snapshots have been asked for.
type watchedBucket struct {
	snapshot.Remote
	asked []snapshot.ID
}

func (b *watchedBucket) Get(ctx context.Context, name string) (io.ReadCloser, error) {
	if id, ok := strings.CutPrefix(name, "snapshots/"); ok {
		b.asked = append(b.asked, snapshot.ID(id))
	}
	return b.Remote.Get(ctx, name)
}

func TestAMountIsFetchedBeforeTheBase(tt *testing.T) {
	key, err := snapshot.NewKey()
	require.NoError(tt, err)
	bucket := &watchedBucket{Remote: cloud.Remote(memblob.OpenBucket(nil))}
	cfg := sandbox.Config{
		Snapshots:   snapshot.Options{Key: key},
		RemoteStore: func(string) snapshot.Remote { return bucket },
	}
	here, there := openAllEngines(tt, cfg), openAllEngines(tt, cfg)
	var ids []snapshot.ID
	for _, dir := range []string{"/project", ""} {
		sb := here.create("wasm", sandbox.Spec{})
		require.NoError(tt, sb.Files().WriteFile(tt.Context(), dir+"/file", []byte("in "+dir), 0))
		ids = append(ids, here.snapshot(sb, dir))
		_, err := here.store.Push(tt.Context(), ids[len(ids)-1], bucket)
		require.NoError(tt, err)
	}

	sb := there.create("wasm", sandbox.Spec{From: ids[1], Mounts: []sandbox.Mount{{Snapshot: ids[0], Path: "/p"}}})
	assert.Equal(tt, ids, bucket.asked)
	text, err := fs.ReadFile(sb.Files().FS(tt.Context(), "/"), "p/file")
	require.NoError(tt, err)
	assert.Equal(tt, "in /project", string(text))
}
