package gitrepo

import (
	"bytes"
	"compress/zlib"
	"encoding/binary"
	"io/fs"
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
	w.Write([]byte(data))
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
		"a delta against itself":   packOf(ownBase),
		"a huge object":            {looseName(someID): compressed("tree 9000000000\x00")},
		"a tree that holds itself": {looseName(someID): compressed("tree 28\x0040000 a\x00" + someID)},
	} {
		err := objectsIn(t, files).Diff(t.Context(), "", someID, new(1000), func(string, Blob, Blob) {})
		assert.ErrorIs(t, err, provider.ErrLimit, name)
	}
}

func FuzzObjects(f *testing.F) {
	f.Add(append([]byte{2<<4 | 1}, compressed("x")...), "\x01\x02\x90\x01\x01y")
	f.Add([]byte{offsetDelta << 4, 0}, "tree 29\x00100644 a\x00"+someID)
	f.Fuzz(func(t *testing.T, entries []byte, text string) {
		for _, files := range []map[string][]byte{packOf(entries), {looseName(someID): compressed(text)}} {
			objects := objectsIn(t, files)
			objects.unpacked = maxUnpacked - 1<<20
			_, _ = objects.applyDelta(entries, []byte(text))
			_, _ = objects.Commit(t.Context(), someID)
			_ = objects.Diff(t.Context(), "", someID, new(1000), func(path string, _, _ Blob) {
				assert.NotContains(t, strings.Split(path, "/"), "..")
			})
		}
	})
}
