//go:build linux

package intercept

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

// A smallOverlay is mounted as it is without root, on a tmpfs whose room for names a test sets.
type smallOverlay struct {
	*Server
	t         *testing.T
	disk, dir string
	top       *file
}

// mountSmallOverlay has the named files in its lower layer, as hard links if areLinks.
func mountSmallOverlay(t *testing.T, areLinks bool, names ...string) *smallOverlay {
	testenv.NeedRoot(t)
	lower := t.TempDir()
	for i, name := range names {
		path := filepath.Join(lower, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o750))
		if areLinks && i > 0 {
			require.NoError(t, os.Link(filepath.Join(lower, names[0]), path))
		} else {
			require.NoError(t, os.WriteFile(path, []byte(name), 0o600))
		}
	}
	o := &smallOverlay{t: t, disk: t.TempDir(), dir: t.TempDir()}
	o.mount("tmpfs", o.disk, "nr_inodes=1000")
	require.NoError(t, os.Mkdir(o.disk+"/upper", 0o700))
	require.NoError(t, os.Mkdir(o.disk+"/work", 0o700))
	const options = "lowerdir=%s,upperdir=%[2]s/upper,workdir=%[2]s/work,index=off,metacopy=off,userxattr"
	o.mount("overlay", o.dir, fmt.Sprintf(options, lower, o.disk))

	var err error
	o.Server, err = New(o.disk, Config{Rootless: true, Limit: 1 << 30})
	require.NoError(t, err)
	t.Cleanup(func() { o.changes.Close() })
	require.NoError(t, o.Add(o.dir))
	o.top = o.at(".")
	t.Cleanup(o.top.mount.top.close)
	return o
}

func (o *smallOverlay) mount(kind, dir, options string) {
	require.NoError(o.t, unix.Mount(kind, dir, kind, 0, options))
	o.t.Cleanup(func() { assert.NoError(o.t, unix.Unmount(dir, unix.MNT_DETACH)) })
}

func (o *smallOverlay) at(name string) *file {
	f, err := o.open(unix.AT_FDCWD, filepath.Join(o.dir, name), unix.O_NOFOLLOW)
	require.NoError(o.t, err)
	o.t.Cleanup(f.close)
	return f
}

func (o *smallOverlay) leaveRoomFor(names uint64) {
	var stat unix.Statfs_t
	require.NoError(o.t, unix.Statfs(o.disk, &stat))
	options := fmt.Sprint("nr_inodes=", stat.Files-stat.Ffree+names)
	require.NoError(o.t, unix.Mount("", o.disk, "", unix.MS_REMOUNT, options))
}

// list returns each path under dir with its mode and contents.
func (o *smallOverlay) list(dir string) (lines []string) {
	tree := os.DirFS(filepath.Join(o.dir, dir))
	require.NoError(o.t, fs.WalkDir(tree, ".", func(path string, entry fs.DirEntry, err error) error {
		require.NoError(o.t, err)
		info, err := entry.Info()
		require.NoError(o.t, err)
		contents, _ := fs.ReadFile(tree, path) // a directory has none
		lines = append(lines, fmt.Sprint(path, " ", info.Mode(), " ", string(contents)))
		return nil
	}))
	return lines
}

// noCaller has no descriptor of any file.
func noCaller(t *testing.T) *call {
	idle, err := os.StartProcess(testenv.Tool(t, "sleep"), []string{"sleep", "600"}, new(os.ProcAttr))
	require.NoError(t, err)
	t.Cleanup(func() {
		assert.NoError(t, idle.Kill())
		_, _ = idle.Wait() // it was killed
	})
	return &call{notification: notification{thread: uint32(idle.Pid)}}
}

func TestARenameThatFillsTheDiskIsUndone(t *testing.T) {
	c := noCaller(t)
	for name, rename := range map[string]func(o *smallOverlay) error{
		"free": func(o *smallOverlay) error {
			return o.moveDir(c, dirEntry{o.top, "old"}, dirEntry{o.top, "free"})
		},

		"empty": func(o *smallOverlay) error {
			return o.renameOnto(c, dirEntry{o.top, "old"}, dirEntry{o.top, "empty"}, o.at("empty"), 0)
		},
		"other": func(o *smallOverlay) error {
			return o.renameOnto(c, dirEntry{o.top, "old"}, dirEntry{o.top, "other"}, o.at("other"), unix.RENAME_EXCHANGE)
		},
	} {
		t.Run(name, func(t *testing.T) {
			for room := uint64(0); ; room++ {
				o := mountSmallOverlay(t, false, "old/1", "old/a/2", "old/a/b/3", "old/c/4", "old/5", "other/d/6")
				require.NoError(t, os.Mkdir(o.dir+"/empty", 0o711))
				all, old := o.list("."), o.list("old")
				o.leaveRoomFor(room)
				err := rename(o)
				require.Empty(t, o.failed, "with room for %d", room)
				if err == nil {
					assert.Equal(t, old, o.list(name))
					assert.NotZero(t, room)
					return
				}
				require.ErrorIs(t, err, unix.ENOSPC)
				require.Equal(t, all, o.list("."), "with room for %d", room)
			}
		})
	}
}

func TestLinksThatAFullDiskSplitAreJoinedAgain(t *testing.T) {
	names := []string{"1", "2", "a/3", "b/c/4"}
	for name, finish := range map[string]func(o *smallOverlay, lower identity){
		"by a save": func(o *smallOverlay, _ identity) { o.RejoinLinks() },
		"by a change": func(o *smallOverlay, lower identity) {
			copied, err := o.joinNames(o.top.mount, lower, nil)
			require.NoError(o.t, err)
			copied.close()
			assert.Empty(o.t, o.split)
		},
	} {
		t.Run(name, func(t *testing.T) {
			timesSplit := 0
			for room := uint64(0); ; room++ {
				o := mountSmallOverlay(t, true, names...)
				all, lower := o.list("."), identityOf(&o.at("1").stat)
				o.leaveRoomFor(room)
				copied, err := o.joinNames(o.top.mount, lower, nil)
				if err == nil {
					copied.close()
					break
				}
				require.ErrorIs(t, err, unix.ENOSPC)
				if len(o.split) > 0 {
					timesSplit++
					for _, name := range names {
						_, isSplit := o.splitState(o.at(name))
						assert.True(t, isSplit, "a change by the name %s must wait", name)
					}
				}
				o.leaveRoomFor(100)
				finish(o, lower)
				assert.Equal(t, all, o.list("."))
				for _, name := range names {
					assert.Equal(t, identityOf(&o.at("1").stat), identityOf(&o.at(name).stat), "room for %d", room)
				}
			}
			assert.NotZero(t, timesSplit)
		})
	}
}
