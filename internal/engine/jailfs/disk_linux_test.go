package jailfs

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
)

func mountAt(t *testing.T, dir string, args ...string) {
	testenv.NeedRoot(t)
	output, err := exec.CommandContext(t.Context(), "mount", append(args, dir)...).CombinedOutput()
	require.NoError(t, err, "%s", output)
	t.Cleanup(func() { _ = unix.Unmount(dir, unix.MNT_DETACH) }) // the test may have done it
}

// newDisk mounts a new ext4 filesystem of 64 MiB, whose image is a sparse file in the directory store.
func newDisk(t *testing.T, store string, features string) (image, dir string) {
	image, dir = filepath.Join(store, "disk"), t.TempDir()
	mkfs := exec.CommandContext(t.Context(), testenv.Tool(t, "mkfs.ext4"), "-q", "-O", features, image, "64M")
	output, err := mkfs.CombinedOutput()
	require.NoError(t, err, "%s", output)
	mountAt(t, dir, "-o", "loop,errors=continue", image)
	return image, dir
}

// cutPower stops a filesystem without writing out its data or its journal.
func cutPower(t *testing.T, dir string) {
	const shutdown, withoutFlush = 0x8004587d, 2
	top, err := os.Open(dir)
	require.NoError(t, err)
	defer top.Close()
	require.NoError(t, unix.IoctlSetPointerInt(int(top.Fd()), shutdown, withoutFlush))
}

func newLayerIn(t *testing.T, dir, lower string) (fsys *FS, upper string) {
	upper = filepath.Join(dir, "upper")
	require.NoError(t, os.Mkdir(upper, 0o755))
	fsys, err := New(upper, lower, 0, nil)
	require.NoError(t, err)
	t.Cleanup(func() { fsys.Close(fs.ErrClosed) })
	return fsys, upper
}

func write(t *testing.T, fsys *FS, name, text string) *File {
	file, err := fsys.Open(name, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644, true)
	require.NoError(t, err)
	_, err = file.Write([]byte(text))
	require.NoError(t, err)
	return file
}

func TestWhatWasSyncedOutlastsAPowerCut(t *testing.T) {
	lower := t.TempDir()
	require.NoError(t, os.Mkdir(lower+"/dir", 0o755))
	for _, name := range []string{"removed", "linked", "touched", "replaced", "dir/moved"} {
		require.NoError(t, os.WriteFile(filepath.Join(lower, name), []byte("saved"), 0o644))
	}
	require.NoError(t, os.Link(lower+"/linked", lower+"/other name"))
	image, disk := newDisk(t, t.TempDir(), "has_journal")
	fsys, upper := newLayerIn(t, disk, lower)

	// The guest syncs none of these, and must still lose nothing that was saved.
	require.NoError(t, fsys.Chmod("/touched", 0o600))
	require.NoError(t, fsys.Rename("/dir", "/renamed"))
	write(t, fsys, "/draft", "replacement")
	require.NoError(t, fsys.Rename("/draft", "/replaced"))

	require.NoError(t, errors.Join(fsys.Remove("/removed"), fsys.Mkdir("/new", 0o755)))
	require.NoError(t, write(t, fsys, "/new/file", "synced").Sync())
	require.NoError(t, write(t, fsys, "/linked", " and synced").Sync())
	write(t, fsys, "/unsynced", "lost")
	cutPower(t, disk)
	fsys.Close(fs.ErrClosed)
	require.NoError(t, unix.Unmount(disk, 0))
	mountAt(t, disk, "-o", "loop", image)

	require.NoError(t, tree.Extract(lower, tree.ExtractOptions{Over: true}, func(w provider.TreeWriter) error {
		return ReadRemains(t.Context(), upper, w)
	}))
	for name, want := range map[string]string{
		"touched": "saved", "renamed/moved": "saved", "replaced": "replacement",
		"new/file": "synced", "linked": "saved and synced", "other name": "saved and synced",
	} {
		text, err := os.ReadFile(filepath.Join(lower, name))
		assert.NoError(t, err)
		assert.Equal(t, want, string(text), name)
	}
	assert.NoFileExists(t, lower+"/removed")
	assert.NoDirExists(t, lower+"/dir")
	unsynced, _ := os.ReadFile(lower + "/unsynced")
	assert.Empty(t, unsynced, "the cut was real")
}

func TestAFullHostDiskFailsTheCallAndLosesNothing(t *testing.T) {
	lower, disk := t.TempDir(), t.TempDir()
	for _, name := range []string{"kept", "removed"} {
		require.NoError(t, os.WriteFile(filepath.Join(lower, name), []byte("saved"), 0o644))
	}
	mountAt(t, disk, "-t", "tmpfs", "-o", "size=64k", "tmpfs")
	fsys, upper := newLayerIn(t, disk, lower)
	filler := write(t, fsys, "/filler", "")
	_, err := filler.Write(make([]byte, 1<<20))
	require.ErrorIs(t, err, syscall.ENOSPC)

	_, err = fsys.Open("/kept", os.O_WRONLY, 0, true)
	assert.ErrorIs(t, err, syscall.ENOSPC)
	assert.ErrorIs(t, fsys.Remove("/kept"), syscall.ENOSPC)
	assert.Contains(t, strings.Join(contents(t, fsys, "/kept"), ""), "saved")

	require.NoError(t, errors.Join(filler.Close(), fsys.Remove("/filler"), fsys.Remove("/removed")))
	var got names
	require.NoError(t, ReadRemains(t.Context(), upper, &got))
	assert.Equal(t, names{".", "-removed"}, got)
}

func TestAWriteThatTheDiskLosesReachesTheGuestOrTheSave(t *testing.T) {
	store := t.TempDir()
	mountAt(t, store, "-t", "tmpfs", "-o", "size=8m", "tmpfs")
	_, disk := newDisk(t, store, "^has_journal")
	fsys, upper := newLayerIn(t, disk, "")
	require.NoError(t, write(t, fsys, "/good", "text").Sync())
	require.ErrorIs(t, os.WriteFile(store+"/filler", make([]byte, 8<<20), 0o600), syscall.ENOSPC)

	data := string(bytes.Repeat([]byte{1}, 1<<20))
	assert.Error(t, write(t, fsys, "/synced", data).Sync())
	require.NoError(t, write(t, fsys, "/unsynced", data).Close())
	top, err := os.Open(disk)
	require.NoError(t, err)
	defer top.Close()
	_ = unix.Syncfs(int(top.Fd())) // as the kernel would after a while, with nobody to tell
	require.NoError(t, os.Remove(store+"/filler"))

	want := names{".", "good", "synced", "!unsynced"}
	var first, second, salvaged names
	require.NoError(t, errors.Join(fsys.Changes(t.Context(), 0, &first), fsys.Changes(t.Context(), 0, &second)))
	require.NoError(t, ReadRemains(t.Context(), upper, &salvaged))
	assert.Equal(t, []names{want, want, want}, []names{first, second, salvaged})
}

func TestADirectoryThatHoldsAFIFOCanBeRenamed(t *testing.T) {
	lower := t.TempDir()
	require.NoError(t, errors.Join(os.Mkdir(lower+"/dir", 0o755), unix.Mkfifo(lower+"/dir/pipe", 0o600)))
	fsys, _ := newLayerIn(t, t.TempDir(), lower)
	require.NoError(t, fsys.Rename("/dir", "/moved"))
	info, err := fsys.Lstat("/moved/pipe")
	require.NoError(t, err)
	assert.Equal(t, fs.ModeNamedPipe|0o600, info.Mode())
}
