package jailfs

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	wazerosys "github.com/tetratelabs/wazero/sys"

	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

func randomChange(random *rand.Rand) func(*FS) error {
	name := func() (path string) {
		for range 1 + random.IntN(3) {
			path += "/" + string(rune('a'+random.IntN(3)))
		}
		return path
	}
	a, b, text := name(), name(), fmt.Sprint(random.IntN(100))
	write := func(flag int) func(*FS) error {
		return func(fsys *FS) error {
			file, err := fsys.Open(a, flag|os.O_WRONLY, 0o644, true)
			if err != nil {
				return err
			}
			_, err = file.Write([]byte(text))
			return errors.Join(err, file.Close())
		}
	}
	mkdir, remove := func(fsys *FS) error { return fsys.Mkdir(a, 0o755) }, func(fsys *FS) error { return fsys.Remove(a) }
	link := func(fsys *FS) error { return fsys.Link(a, b) }
	changes := []func(*FS) error{
		mkdir, mkdir, mkdir, remove, remove, write(os.O_CREATE | os.O_TRUNC), write(os.O_APPEND),
		func(fsys *FS) error { return fsys.Rename(a, b) },
		func(fsys *FS) error { return fsys.Replace(a, b) },
		func(fsys *FS) error { return fsys.Symlink(b, a) },
		link, link, write(os.O_CREATE | os.O_APPEND),
		func(fsys *FS) error { return fsys.Chmod(a, 0o750) },
	}
	return changes[random.IntN(len(changes))]
}

func contents(t *testing.T, fsys *FS, path string) (all []string) {
	info, err := fsys.Lstat(path)
	require.NoError(t, err)
	target, _ := fsys.Readlink(path)
	var data []byte
	if file, err := fsys.Open(path, os.O_RDONLY, 0, false); err == nil {
		data, _ = io.ReadAll(file)
		names, _ := file.Readdirnames(-1)
		require.NoError(t, file.Close())
		for _, name := range slices.Sorted(slices.Values(names)) {
			all = append(all, contents(t, fsys, filepath.Join(path, name))...)
		}
	}
	var links uint64
	if !info.IsDir() {
		links = wazerosys.NewStat_t(info).Nlink - fsys.RemovedNames(info)
	}
	return append(all, fmt.Sprint(path, " ", info.Mode(), " ", links, " ", target, string(data)))
}

// Each generation lies over the one before, as it comes back from the store.
func TestALayerBehavesAsAPlainDirectory(t *testing.T) {
	store, err := catalog.New(t.TempDir(), catalog.Options{})
	require.NoError(t, err)
	open := func(base string) *FS {
		dir := t.TempDir()
		require.NoError(t, os.Chmod(dir, 0o755))
		fsys, err := New(dir, base, 0, nil)
		require.NoError(t, err)
		t.Cleanup(func() { fsys.Close(fs.ErrClosed) })
		return fsys
	}
	require.NoError(t, store.Do(t.Context(), func(tx *catalog.Tx) error {
		keep := func(over objects.Ref, read func(provider.TreeWriter) error) (objects.Ref, *FS) {
			b, dir := tx.NewBuilder(), t.TempDir()
			require.NoError(t, read(b))
			ref, err := tx.Finish(b, over)
			require.NoError(t, err)
			require.NoError(t, tree.Extract(dir, tree.ExtractOptions{}, func(w provider.TreeWriter) error {
				return tx.WriteTree(t.Context(), ref, "", w)
			}))
			return ref, open(dir)
		}
		for seed := range uint64(25) {
			random, plain, layered, lower := rand.New(rand.NewPCG(seed, 0)), open(""), open(""), objects.Ref{}
			for range 4 {
				for step := range 60 {
					change := randomChange(random)
					want, got := change(plain), change(layered)
					require.Equal(t, want == nil, got == nil, "seed %d, step %d: %v and %v", seed, step, want, got)
				}
				want := contents(t, plain, "/")
				require.Equal(t, want, contents(t, layered, "/"), "seed %d", seed)
				_, walked := keep(objects.Ref{}, func(w provider.TreeWriter) error {
					return layered.Walk(t.Context(), "/", nil, w)
				})
				require.Equal(t, want, contents(t, walked, "/"), "seed %d", seed)
				lower, layered = keep(lower, func(w provider.TreeWriter) error { return layered.Changes(t.Context(), 0, w) })
				require.Equal(t, want, contents(t, layered, "/"), "seed %d", seed)
			}
		}
		return nil
	}))
}

type names []string

func (n *names) Entry(e provider.Entry) error {
	*n = append(*n, e.Path)
	if e.Removed {
		(*n)[len(*n)-1] = "-" + e.Path
	}
	if e.Omitted != nil {
		(*n)[len(*n)-1] = "!" + e.Path
	}
	return nil
}

func (*names) Data([]byte) error { return nil }
func (*names) Hole(int64) error  { return nil }

func TestRemainsHaveRemovalsAndNoPartOfACopy(t *testing.T) {
	lower, upper := t.TempDir(), filepath.Join(t.TempDir(), "upper")
	require.NoError(t, errors.Join(os.Mkdir(upper, 0o700), os.WriteFile(lower+"/removed", nil, 0o600),
		os.WriteFile(lower+"/moved", nil, 0o600)))
	fsys, err := New(upper, lower, 0, nil)
	require.NoError(t, err)
	require.NoError(t, errors.Join(fsys.Remove("/removed"), fsys.Rename("/moved", "/here")))
	require.NoError(t, os.WriteFile(filepath.Join(upper, fileops.DraftName()), []byte("a part"), 0o600))
	fsys.Close(fs.ErrClosed)

	// A record that was cut short, and the zeros that a power cut leaves, name nothing.
	journal, err := os.OpenFile(upper+journalSuffix, os.O_WRONLY|os.O_APPEND, 0)
	require.NoError(t, err)
	_, err = journal.WriteString("\x01\x02\x03\x04hsrc\x00\x00\x00\x00\x00\x00\x00\x00")
	require.NoError(t, errors.Join(err, journal.Close()))
	noteMovedLocked := filepath.Join(t.TempDir(), "moved")
	require.NoError(t, os.Rename(filepath.Dir(upper), noteMovedLocked))
	upper = filepath.Join(noteMovedLocked, "upper")

	var got names
	require.NoError(t, ReadRemains(t.Context(), upper, &got))
	assert.ElementsMatch(t, []string{".", "here", "-moved", "-removed"}, got)
}

func TestRemainsWithAListInPlaceOfAJournalOpen(t *testing.T) {
	upper := filepath.Join(t.TempDir(), "upper")
	require.NoError(t, os.Mkdir(upper, 0o700))
	require.NoError(t, os.WriteFile(upper+".hidden", []byte("removed\x00cut sh"), 0o600))
	for _, name := range []string{".copy-0123456789abcdef01234567", ".copy-of-mine"} {
		require.NoError(t, os.WriteFile(filepath.Join(upper, name), nil, 0o600))
	}
	var got names
	require.NoError(t, ReadRemains(t.Context(), upper, &got))
	assert.ElementsMatch(t, []string{".", ".copy-of-mine", "-removed"}, got)
}

// withLinks returns a layer over a file that is named a, dir/b and dir/c.
func withLinks(t *testing.T, limit int64) *FS {
	lower := t.TempDir()
	require.NoError(t, os.Mkdir(lower+"/dir", 0o755))
	require.NoError(t, os.WriteFile(lower+"/a", []byte("old"), 0o644))
	require.NoError(t, errors.Join(os.Link(lower+"/a", lower+"/dir/b"), os.Link(lower+"/a", lower+"/dir/c")))
	fsys, err := New(t.TempDir(), lower, limit, nil)
	require.NoError(t, err)
	t.Cleanup(func() { fsys.Close(fs.ErrClosed) })
	return fsys
}

func TestADescriptorSeesAWriteThroughAnotherName(t *testing.T) {
	fsys := withLinks(t, 0)
	reader, err := fsys.Open("/dir/b", os.O_RDONLY, 0, true)
	require.NoError(t, err)
	require.NoError(t, fsys.Remove("/dir/b"))
	writer, err := fsys.Open("/a", os.O_WRONLY|os.O_TRUNC, 0, true)
	require.NoError(t, err)
	_, err = writer.Write([]byte("new"))
	require.NoError(t, err)
	text, err := io.ReadAll(reader)
	require.NoError(t, err)
	assert.Equal(t, "new", string(text))
}

func TestLinksThatDoNotFitStayJoined(t *testing.T) {
	fsys := withLinks(t, 3*entryCost+100) // the directory and two of the three names
	before := contents(t, fsys, "/")
	_, err := fsys.Open("/a", os.O_WRONLY|os.O_TRUNC, 0, true)
	require.ErrorIs(t, err, provider.ErrNoSpace)
	assert.Equal(t, before, contents(t, fsys, "/"))
	assert.EqualValues(t, entryCost, fsys.Used(), "only the directory was kept")
}
