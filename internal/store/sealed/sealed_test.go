package sealed

import (
	"bytes"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// A fixture is an object store, and a seeded source of memory.
type fixture struct {
	*testing.T
	dir    string
	store  *objects.Store
	source *rand.ChaCha8
	random *rand.Rand
}

func newFixture(t *testing.T, seed byte) fixture {
	dir, source := t.TempDir(), rand.NewChaCha8([32]byte{seed})
	return fixture{t, dir, objects.New(dir), source, rand.New(source)}
}

func (f fixture) noise(size int) []byte {
	data := make([]byte, size)
	_, _ = f.source.Read(data)
	return data
}

func (f fixture) begin() merkle.Forest {
	session, err := f.store.Begin(f.Context())
	require.NoError(f, err)
	return merkle.Forest{Session: session, Limits: merkle.Limits{Entries: 100, Bytes: 64 << 20}}
}

// seal stores one file, and returns its image and the bytes that the store has gained.
func (f fixture) seal(earlier *Image, write func(provider.TreeWriter) error) (_ *Image, gained int64) {
	forest := f.begin()
	defer forest.Close()
	_, before := f.store.Size()
	w := NewWriter(f.Context(), forest, earlier)
	part := w.Part("memory")
	require.NoError(f, part.Entry(provider.Entry{Path: ".", Mode: fs.ModeDir}))
	require.NoError(f, part.Entry(provider.Entry{Path: "pages"}))
	require.NoError(f, write(part))
	require.NoError(f, part.Close())
	ref, key, err := w.Finish()
	require.NoError(f, err)
	require.NoError(f, forest.Commit())
	image, err := Open(f.Context(), forest, ref, key)
	require.NoError(f, err)
	f.Cleanup(image.Close)
	_, after := f.store.Size()
	return image, after - before
}

func (f fixture) sealBytes(earlier *Image, data []byte) (_ *Image, gained int64) {
	image, gained := f.seal(earlier, func(w provider.TreeWriter) error { return w.Data(data) })
	got, err := io.ReadAll(f.pages(image))
	require.NoError(f, err)
	require.True(f, bytes.Equal(data, got))
	return image, gained
}

func (f fixture) pages(image *Image) *io.SectionReader {
	file, err := image.File("memory", "pages")
	require.NoError(f, err)
	return file
}

func TestAnyPartReadsBack(t *testing.T) {
	for seed := range byte(8) {
		f := newFixture(t, seed)
		var want []byte
		image, _ := f.seal(nil, func(w provider.TreeWriter) (err error) {
			for i := 0; i < 30 && err == nil; i++ {
				size := 1 + f.random.IntN(1<<f.random.IntN(21))
				data := [][]byte{f.noise(size), bytes.Repeat([]byte{byte(i)}, size), make([]byte, size)}[i%3]
				want = append(want, data...)
				if i%6 == 2 {
					err = w.Hole(int64(size))
				} else {
					err = w.Data(data)
				}
			}
			return err
		})
		file := f.pages(image)
		require.EqualValues(t, len(want), file.Size())
		for range 200 {
			start := f.random.IntN(len(want))
			got := f.noise(min(len(want)-start, f.random.IntN(3*chunkSize)))
			_, err := file.ReadAt(got, int64(start))
			require.NoError(t, err)
			require.True(t, bytes.Equal(want[start:][:len(got)], got), "seed %d, offset %d", seed, start)
		}
		dir := t.TempDir()
		require.NoError(t, tree.Extract(dir, tree.ExtractOptions{}, func(w provider.TreeWriter) error {
			return image.WritePart(t.Context(), "memory", w)
		}))
		got, err := os.ReadFile(filepath.Join(dir, "pages"))
		require.NoError(t, err)
		require.True(t, bytes.Equal(want, got), "seed %d", seed)
	}
}

func TestALaterImageStoresWhatHasChanged(t *testing.T) {
	const size, pages = 16 << 20, 16 << 20 / pageSize
	for name, change := range map[string]func(f fixture, data []byte) []byte{
		"in one run": func(f fixture, data []byte) []byte {
			copy(data[size/3:], f.noise(size/100))
			return data
		},
		"in scattered pages": func(f fixture, data []byte) []byte {
			for range pages / 100 {
				data[f.random.IntN(size)]++
			}
			return data
		},
		"by new pages that move the rest": func(f fixture, data []byte) []byte {
			for range pages / 200 {
				data = slices.Insert(data, f.random.IntN(pages)*pageSize, f.noise(pageSize)...)
			}
			return data
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, 1)
			data := f.noise(size)
			first, all := f.sealBytes(nil, data)
			_, gained := f.sealBytes(first, change(f, data))
			assert.Less(t, gained, all/20)
		})
	}
}

func TestAnImageHasNoKeyToMemoryThatItDoesNotNeed(t *testing.T) {
	f := newFixture(t, 1)
	data := f.noise(8 * chunkSize)
	first, _ := f.sealBytes(nil, data)
	data[0]++
	second, _ := f.sealBytes(first, data)
	table, later := first.entries[1].Chunks, second.entries[1].Chunks
	overwritten, shared := table.at(0).key, table.at(1).key
	assert.False(t, bytes.Contains(later, overwritten[:]))
	assert.True(t, bytes.Contains(later, shared[:]))
}

func TestALongLineageKeepsLittleThatIsDead(t *testing.T) {
	f := newFixture(t, 1)
	data := f.noise(64 * chunkSize)
	var image *Image
	for round := range 60 {
		copy(data[round*chunkSize:], f.noise(len(data))) // each round leaves one more chunk as it is
		image, _ = f.sealBytes(image, data)
		var kept int64
		for _, segment := range image.segments {
			kept += segment.Size
		}
		require.Less(t, kept, int64(4*len(data)), "round %d", round)
	}
}

func TestDamageIsNeitherReadNorShared(t *testing.T) {
	f := newFixture(t, 1)
	data := f.noise(8 * chunkSize)
	damaged, _ := f.sealBytes(nil, data)
	packs, err := filepath.Glob(filepath.Join(f.dir, "*.pack"))
	require.NoError(t, err)
	pack, err := os.ReadFile(packs[0])
	require.NoError(t, err)
	pack[2*chunkSize+pageSize]++
	require.NoError(t, os.WriteFile(packs[0], pack, 0o600))

	got := make([]byte, len(data))
	n, err := f.pages(damaged).ReadAt(got, 0)
	require.ErrorIs(t, err, objects.ErrCorrupt)
	assert.Equal(t, 2*chunkSize, n)
	assert.False(t, bytes.Contains(got, data[n:][:64]), "nothing of the damaged chunk is given out")
	later, _ := f.sealBytes(damaged, data)
	assert.NotContains(t, later.segments, damaged.segments[0])
}

func TestAnImageOutlastsASweep(t *testing.T) {
	f := newFixture(t, 1)
	data := f.noise(chunkSize)
	image, _ := f.sealBytes(nil, data)
	session, err := f.store.BeginAlone(t.Context())
	require.NoError(t, err)
	defer session.Close()
	freed, err := session.Sweep(t.Context(), nil)
	require.NoError(t, err)
	require.Positive(t, freed)
	got, err := io.ReadAll(f.pages(image))
	require.NoError(t, err)
	assert.Equal(t, data, got)
}

func TestAnEndlessImageIsRefused(t *testing.T) {
	f := newFixture(t, 1)
	forest := f.begin()
	defer forest.Close()
	w := NewWriter(t.Context(), forest, nil)
	part := w.Part("memory")
	err := part.Entry(provider.Entry{Path: "pages"})
	for written := int64(0); err == nil && written < 2*forest.Limits.Bytes; written += int64(len(shortHole)) {
		err = part.Data(shortHole)
	}
	assert.ErrorIs(t, err, provider.ErrLimit)
	assert.NoError(t, w.Wait())
}
