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

type traveller struct {
	*testing.T
	*sandbox.Manager
	store       *snapshot.Store
	linux, wasm string
}

func newTraveller(t *testing.T, cfg sandbox.Config) traveller {
	testenv.NeedRoot(t)
	t.Setenv("PATH", filepath.Dir(testenv.Tool(t, "runsc"))+":"+os.Getenv("PATH"))
	cfg.Providers, cfg.StateDir, cfg.CacheDir = auto.Providers(), testenv.TempDir(t), testenv.CacheDir(t)
	m, err := sandbox.Open(t.Context(), cfg)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, m.Close()) })
	store, err := m.Snapshots()
	require.NoError(t, err)
	// A module whose _start does nothing.
	const idle = "\x00asm\x01\x00\x00\x00\x01\x04\x01\x60\x00\x00\x03\x02\x01\x00\x07\x0a\x01\x06_start\x00\x00\x0a\x04\x01\x02\x00\x0b"
	module := filepath.Join(t.TempDir(), "idle.wasm")
	require.NoError(t, os.WriteFile(module, []byte(idle), 0o644))
	return traveller{t, m, store, "dir:" + t.TempDir(), module}
}

// linuxEngines has Firecracker where `make test-firecracker` has promised it.
func linuxEngines() []string {
	if os.Getenv("SANDBOX_TEST_FIRECRACKER") != "" {
		return []string{"runc", "gvisor", "firecracker"}
	}
	return []string{"runc", "gvisor"}
}

func (t traveller) create(engine string, spec sandbox.Spec) sandbox.Sandbox {
	spec.Provider, spec.Isolation = engine, sandbox.Container|sandbox.UserKernel|sandbox.MicroVM|sandbox.Wasm
	if spec.Image = t.linux; engine == "wasm" {
		spec.Image = t.wasm
	}
	sb, err := t.Create(t.Context(), spec)
	require.NoError(t, err)
	return sb
}

func (t traveller) snapshot(sb sandbox.Sandbox, dir string) snapshot.ID {
	id, err := sb.Snapshot(t.Context(), sandbox.SnapshotOptions{Dir: dir})
	require.NoError(t, err)
	require.NoError(t, sb.Close())
	return id
}

// A sight is a file as a guest shows it. A save may be off from its modTime by up to slack.
type sight struct {
	text    string
	modTime time.Time
	slack   time.Duration
}

func (t traveller) assertSame(before, after []sight, engine string) {
	require.Len(t, after, len(before), "on %s", engine)
	for i, was := range before {
		assert.Equal(t, was.text, after[i].text, "on %s", engine)
		assert.WithinDuration(t, was.modTime, after[i].modTime, was.slack, "%s on %s", was.text, engine)
	}
}

// see describes a tree as the guest shows it.
func (t traveller) see(sb sandbox.Sandbox, dir string) (lines []sight) {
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
			lines = append(lines, t.see(sb, path)...)
		} else if info.Mode.IsRegular() {
			contents, err = sb.Files().ReadFile(t.Context(), path)
			require.NoError(t, err)
		}
		text := fmt.Sprintf("%q %v %x %s", path, info.Mode, sha256.Sum256(contents), info.LinkTarget)
		lines = append(lines, sight{text, info.ModTime, slack})
	}
	return lines
}

func TestADirectoryMakesTheTrip(tt *testing.T) {
	t, source := newTraveller(tt, sandbox.Config{}), tt.TempDir()
	require.NoError(t, errors.Join(
		os.Mkdir(source+"/dir", 0o750), os.WriteFile(source+"/dir/large", bytes.Repeat([]byte("0123456789"), 100_000), 0o755),
		os.WriteFile(source+"/caf\xe9", nil, 0o400), os.Symlink("../nowhere", source+"/dir/link"), os.Link(source+"/dir/large", source+"/twin"),
		os.Chown(source+"/dir", 1234, 1234), unix.Setxattr(source+"/dir", "user.note", []byte("kept"), 0)))
	first, err := t.store.Save(t.Context(), source, snapshot.SaveOptions{})
	require.NoError(t, err)

	id, seen, added := first, []sight(nil), []snapshot.Change(nil)
	for _, engine := range append(linuxEngines(), "wasm", "runc") {
		sb := t.create(engine, sandbox.Spec{Mounts: []sandbox.Mount{{Snapshot: id, Path: "/p"}}})
		if seen != nil {
			t.assertSame(seen, t.see(sb, "/p"), engine)
		}
		stamp := fmt.Sprint("dir/", len(added), "-", engine)
		require.NoError(t, sb.Files().WriteFile(t.Context(), "/p/"+stamp, []byte(engine), 0))
		seen, added = t.see(sb, "/p"), append(added, snapshot.Change{Path: stamp, Op: snapshot.Added})
		id = t.snapshot(sb, "/p")
	}
	changes, err := t.store.Diff(t.Context(), first, id)
	require.NoError(t, err)
	assert.Equal(t, added, changes)
}

func TestAFilesystemMakesTheTrip(tt *testing.T) {
	t := newTraveller(tt, sandbox.Config{})
	engines := append(linuxEngines(), "runc")
	for i := range engines {
		require.NoError(t, os.MkdirAll(filepath.Join(strings.TrimPrefix(t.linux, "dir:"), "d", fmt.Sprint(i), "inner"), 0o755))
	}
	var id snapshot.ID
	var seen []sight
	for i, engine := range engines {
		sb := t.create(engine, sandbox.Spec{From: id})
		if seen != nil {
			t.assertSame(seen, slices.Concat(t.see(sb, "/d"), t.see(sb, "/tmp")), engine)
		}
		files, dir := sb.Files(), fmt.Sprint("/d/", i)
		require.NoError(t, errors.Join(files.RemoveAll(t.Context(), dir), files.WriteFile(t.Context(), "/tmp/"+engine, []byte(dir), 0)))
		if i%2 == 1 {
			require.NoError(t, files.WriteFile(t.Context(), dir+"/fresh", nil, 0))
		}
		seen = slices.Concat(t.see(sb, "/d"), t.see(sb, "/tmp"))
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
	cfg := sandbox.Config{Snapshots: snapshot.Options{Key: key}, RemoteStore: func(string) snapshot.Remote { return bucket }}
	here, there := newTraveller(tt, cfg), newTraveller(tt, cfg)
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
