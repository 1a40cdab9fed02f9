//go:build linux

package copies

import (
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// A listing is a tree as lines of text.
type listing []string

func (l *listing) Entry(e provider.Entry) error {
	switch {
	case e.Removed:
		*l = append(*l, "-"+e.Path)
	case e.Omitted != nil:
		*l = append(*l, "!"+e.Path)
	default:
		*l = append(*l, fmt.Sprint(e.Path, " ", e.Mode, " ", e.Target, e.SameAs))
	}
	return nil
}

func (l *listing) Data(p []byte) error {
	(*l)[len(*l)-1] += string(p)
	return nil
}

func (*listing) Hole(int64) error { return nil }

func source(t *testing.T, dir string) func(provider.TreeWriter) error {
	return func(w provider.TreeWriter) error { return new(tree.Walker).WalkDir(t.Context(), dir, w) }
}

func describe(t *testing.T, write func(provider.TreeWriter) error) (l listing) {
	require.NoError(t, write(&l))
	return l
}

func changes(t *testing.T, ls *Layers, n int) func(provider.TreeWriter) error {
	return func(w provider.TreeWriter) error { return ls.Changes(t.Context(), n, w) }
}

func withFiles(t *testing.T, names ...string) string {
	dir := t.TempDir()
	for _, name := range names {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte("old"), 0o644))
	}
	require.NoError(t, os.Chmod(dir, 0o755))
	return dir
}

// mounted returns layers with a tree copied to /m/n.
func mounted(t *testing.T, from string) (ls *Layers, root string) {
	ls, root = new(Layers), withFiles(t, "m/n/covered", "kept")
	require.NoError(t, ls.Copy(t.Context(), 0, root, func(provider.TreeWriter) error { return nil }))
	require.NoError(t, ls.Copy(t.Context(), 1, root+"/m/n", source(t, from)))
	return ls, root
}

func scramble(random *rand.Rand, dir string, steps int) {
	root, _ := os.OpenRoot(dir)
	defer root.Close()
	name := func() string { return []string{"a", "b", "c", "a/a", "a/b", "b/a", "a/a/a"}[random.IntN(7)] }
	for range steps {
		_ = []func() error{ // many make no sense, and fail
			func() error { return root.WriteFile(name(), fmt.Append(nil, random.IntN(10)), 0o644) },
			func() error { return root.MkdirAll(name(), 0o755) },
			func() error { return root.RemoveAll(name()) },
			func() error { return root.Rename(name(), name()) },
			func() error { return root.Link(name(), name()) },
			func() error { return root.Symlink("/nowhere", name()) },
			func() error { return root.Chmod(name(), 0o700) },
		}[random.IntN(7)]()
	}
}

func TestTheChangesTurnTheOldTreeIntoTheNew(t *testing.T) {
	for seed := range uint64(300) {
		random, old := rand.New(rand.NewPCG(seed, 0)), withFiles(t)
		scramble(random, old, 20)
		ls, root := mounted(t, old)
		require.Equal(t, describe(t, source(t, old)), describe(t, source(t, root+"/m/n")), seed)
		scramble(random, root+"/m/n", 8)
		require.NoError(t, tree.Extract(old, tree.ExtractOptions{Over: true}, changes(t, ls, 1)), seed)
		require.Equal(t, describe(t, source(t, root+"/m/n")), describe(t, source(t, old)), seed)
	}
}

const top = ". drwxr-xr-x "

func TestWhatIsUnchangedIsNotSent(t *testing.T) {
	ls, root := mounted(t, withFiles(t, "file", "dir/file", "dir/mapped"))
	assert.Equal(t, listing{top}, describe(t, changes(t, ls, 0)))
	assert.Equal(t, listing{top}, describe(t, changes(t, ls, 1)))

	file, err := os.OpenFile(root+"/m/n/dir/mapped", os.O_RDWR, 0)
	require.NoError(t, err)
	defer file.Close()
	mapping, err := unix.Mmap(int(file.Fd()), 0, 3, unix.PROT_WRITE, unix.MAP_SHARED)
	require.NoError(t, err)
	copy(mapping, "new")
	require.NoError(t, unix.Munmap(mapping))
	assert.Equal(t, listing{top, "dir drwxr-xr-x ", "dir/mapped -rw-r--r-- new"}, describe(t, changes(t, ls, 1)))
	assert.ErrorIs(t, ls.Changes(t.Context(), 2, new(listing)), fs.ErrNotExist)
}

func TestAMountIsWhatIsAtItsPath(t *testing.T) {
	ls, root := mounted(t, withFiles(t, "file"))
	require.NoError(t, os.Rename(root+"/m", root+"/moved"))
	assert.Equal(t, listing{top}, describe(t, changes(t, ls, 1)), "with nothing there, it is followed")
	assert.Equal(t, listing{top, "-m", "moved drwxr-xr-x ", "moved/n drwxr-xr-x "}, describe(t, changes(t, ls, 0)))

	require.NoError(t, os.RemoveAll(root+"/moved"))
	assert.Equal(t, listing{top, "-file"}, describe(t, changes(t, ls, 1)))

	require.NoError(t, os.MkdirAll(root+"/m/n/again", 0o755))
	assert.Equal(t, listing{top, "-file", "again drwxr-xr-x "}, describe(t, changes(t, ls, 1)))
}

func TestAFailedCopyLeavesWhatWasThere(t *testing.T) {
	ls, root := mounted(t, withFiles(t, "dir/file"))
	before := describe(t, source(t, root))
	err := ls.Copy(t.Context(), 2, root+"/m/n/dir", func(w provider.TreeWriter) error {
		require.NoError(t, source(t, withFiles(t, "half"))(w))
		return fs.ErrClosed
	})
	assert.ErrorIs(t, err, fs.ErrClosed)
	assert.Equal(t, before, describe(t, source(t, root)))
	assert.NoError(t, ls.Copy(t.Context(), 2, root+"/m/n/dir", source(t, withFiles(t))))
}

func TestLinksStayJoinedWhenOneNamesDirectoryIsRenamed(t *testing.T) {
	from := withFiles(t, "dir/a", "other/untouched")
	require.NoError(t, os.Link(from+"/dir/a", from+"/other/b"))
	ls, root := mounted(t, from)
	require.NoError(t, os.Rename(root+"/m/n/dir", root+"/m/n/moved"))
	want := listing{
		top, "-dir", "moved drwxr-xr-x ", "moved/a -rw-r--r-- old", "other drwxr-xr-x ", "other/b ---------- moved/a",
	}
	assert.Equal(t, want, describe(t, changes(t, ls, 1)))
}

func TestAPathThatIsTooDeepCostsNoOther(t *testing.T) {
	ls, root := mounted(t, withFiles(t, "removed"))
	require.NoError(t, os.MkdirAll(root+"/m/n"+strings.Repeat("/d", tree.MaxDepth+4), 0o755))
	require.NoError(t, os.WriteFile(root+"/m/n/kept", []byte("new"), 0o644))
	require.NoError(t, os.Remove(root+"/m/n/removed"))
	tooDeep := "!d" + strings.Repeat("/d", tree.MaxDepth)
	assert.Subset(t, describe(t, changes(t, ls, 1)), listing{"-removed", "kept -rw-r--r-- new", tooDeep})
}
