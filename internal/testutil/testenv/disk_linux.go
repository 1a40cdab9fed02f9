package testenv

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// A Disk is a filesystem of a test's own, which the test may fill.
type Disk struct{ Dir string }

// SmallDisk mounts an ext4 filesystem until the test ends. It needs root.
func SmallDisk(t testing.TB, size int64) Disk {
	NeedRoot(t)
	scratch := TempDir(t)
	image := filepath.Join(scratch, "image")
	dir := filepath.Join(scratch, "mounted")
	require.NoError(t, os.WriteFile(image, nil, 0o600))
	require.NoError(t, os.Truncate(image, size))
	require.NoError(t, os.Mkdir(dir, 0o755))
	for _, command := range [][]string{
		{"/sbin/mkfs.ext4", "-q", "-F", "-m", "0", "-b", "4096", image},
		{"mount", "-o", "loop", image, dir},
	} {
		if output, err := exec.CommandContext(t.Context(), command[0], command[1:]...).CombinedOutput(); err != nil {
			Skip(t, "cannot make a disk: %v: %s", err, output)
		}
	}
	t.Cleanup(func() { assert.NoError(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	return Disk{dir}
}

// Fill takes all of the disk's free space but about leave bytes, until Free is called.
func (d Disk) Fill(t testing.TB, leave int64) {
	filler, err := os.Create(d.fillerPath())
	require.NoError(t, err)
	defer filler.Close()
	var stat unix.Statfs_t
	require.NoError(t, unix.Statfs(d.Dir, &stat))
	if size := int64(stat.Bavail)*stat.Bsize - leave; size > 0 {
		if err := unix.Fallocate(int(filler.Fd()), 0, 0, size); err != nil {
			require.ErrorIs(t, err, unix.ENOSPC) // another writer took some
		}
	}
}

// Free undoes Fill, if that was called.
func (d Disk) Free(t testing.TB) { require.NoError(t, os.RemoveAll(d.fillerPath())) }

// fillerPath is the file that Fill creates.
func (d Disk) fillerPath() string { return filepath.Join(d.Dir, "filler") }
