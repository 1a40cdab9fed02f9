package gitrepo

import (
	"bytes"
	"compress/zlib"
	"encoding/binary"
	"fmt"
	"io/fs"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/provider"
)

type memoryFile struct{ *bytes.Reader }

func (memoryFile) Close() error { return nil }

var someID = strings.Repeat("\x01", 20)

func compressed(data string) []byte {
	var packed bytes.Buffer
	w := zlib.NewWriter(&packed)
	fmt.Fprint(w, data)
	w.Close()
	return packed.Bytes()
}

// objectsIn opens a repository that has these files.
func objectsIn(t *testing.T, files map[string][]byte) *Objects {
	objects, err := OpenObjects(SHA1, []string{"pack/p.idx"}, func(name string) (File, error) {
		if files[name] == nil {
			return nil, fs.ErrNotExist
		}
		return memoryFile{bytes.NewReader(files[name])}, nil
	})
	require.NoError(t, err)
	return objects
}

// packOf returns the files of a pack whose index has someID at the start of entries.
func packOf(entries []byte) map[string][]byte {
	index := binary.BigEndian.AppendUint32(append([]byte(packIndexMagic), make([]byte, 255*4)...), 1)
	index = binary.BigEndian.AppendUint32(append(index, someID+"crc."...), 1)
	return map[string][]byte{"pack/p.idx": index, "pack/p.pack": append([]byte{0}, entries...)}
}

func TestHostileObjectsEndInALimit(t *testing.T) {
	ownBase := slices.Concat([]byte{idDelta<<4 | 2}, []byte(someID), compressed("\x00\x00"))
	for name, files := range map[string]map[string][]byte{
		"a delta against itself": packOf(ownBase),
		"a huge object":          {looseName(someID): compressed("tree 9000000000\x00")},
	} {
		err := objectsIn(t, files).Diff(t.Context(), "", someID, new(1000), func(string, Blob, Blob) {})
		assert.ErrorIs(t, err, provider.ErrLimit, name)
	}
}

// putTree adds a loose tree to files, and returns its id.
func putTree(files map[string][]byte, text string) string {
	id := SHA1.objectID("tree", []byte(text))
	files[looseName(id)] = compressed(string(Header("tree", int64(len(text)))) + text)
	return id
}

func TestNestedTreesEndInALimit(t *testing.T) {
	large := "100644 " + strings.Repeat("z", 8<<20) + "\x00" + someID
	for depth, filling := range map[int]string{maxTreeDepth + 2: "", maxOpenTrees>>23 + 1: large} {
		files := map[string][]byte{}
		id := putTree(files, "")
		for range depth {
			id = putTree(files, "40000 a\x00"+id+filling)
		}
		err := objectsIn(t, files).Diff(t.Context(), "", id, new(1<<30), func(string, Blob, Blob) {})
		assert.ErrorIs(t, err, provider.ErrLimit, depth)
	}
}

func TestUnchangedFilesBelowALongNameCostNoPath(t *testing.T) {
	var unchanged strings.Builder
	for i := range 1000 {
		fmt.Fprintf(&unchanged, "100644 %d\x00%s", i, someID)
	}
	files := map[string][]byte{}
	dir := "40000 " + strings.Repeat("d", 1<<20) + "\x00"
	old := putTree(files, dir+putTree(files, unchanged.String()))
	current := putTree(files, dir+putTree(files, unchanged.String()+"100644 new\x00"+someID))
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	require.NoError(t, objectsIn(t, files).Diff(t.Context(), old, current, new(1<<20), func(string, Blob, Blob) {}))
	runtime.ReadMemStats(&after)
	assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(100<<20))
}

func TestAnObjectMustHaveItsID(t *testing.T) {
	files := map[string][]byte{looseName(someID): compressed("tree 28\x0040000 a\x00" + someID)}
	_, err := objectsIn(t, files).Read(t.Context(), "tree", someID)
	assert.ErrorIs(t, err, errDamaged)
}

type failingFile struct{ memoryFile }

func (failingFile) ReadAt([]byte, int64) (int, error) { return 0, fs.ErrPermission }

func TestAFailedReadIsNoMissingObject(t *testing.T) {
	objects, err := OpenObjects(SHA1, []string{"pack/p.idx"}, func(name string) (File, error) {
		if !strings.HasPrefix(name, "pack/") {
			return nil, fs.ErrNotExist
		}
		return failingFile{}, nil
	})
	require.NoError(t, err)
	_, err = objects.Has(someID)
	assert.ErrorIs(t, err, fs.ErrPermission)
	_, err = objects.Read(t.Context(), "blob", someID)
	assert.ErrorIs(t, err, fs.ErrPermission)
}

func FuzzObjects(f *testing.F) {
	f.Add(append([]byte{2<<4 | 1}, compressed("x")...), "\x01\x02\x90\x01\x01y")
	f.Add([]byte{offsetDelta << 4, 0}, "tree 29\x00100644 a\x00"+someID)
	f.Fuzz(func(t *testing.T, entries []byte, text string) {
		kind, contents, _ := strings.Cut(text, " ")
		_, contents, _ = strings.Cut(contents, "\x00")
		looseID := SHA1.objectID(kind, []byte(contents))
		loose := map[string][]byte{looseName(looseID): compressed(text)}
		for id, files := range map[string]map[string][]byte{someID: packOf(entries), looseID: loose} {
			objects := objectsIn(t, files)
			objects.unpacked = maxUnpacked - 1<<20
			_, _ = objects.applyDelta(entries, []byte(text))
			_, _ = objects.Commit(t.Context(), id)
			_ = objects.Diff(t.Context(), "", id, new(1000), func(path string, _, _ Blob) {
				assert.NotContains(t, strings.Split(path, "/"), "..")
			})
		}
	})
}
