package catalog

import (
	"bytes"
	"encoding/base64"
	"errors"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/sealed"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

const value = "dummy-secret-value"

func TestWritesMakeNoDifferenceToAScan(t *testing.T) {
	text := []byte("a" + value + value + " " + strings.Join(strings.Split(value, ""), "\x00") + "\x00")
	for _, prefix := range []string{"", "x", "x:"} {
		text = base64.StdEncoding.AppendEncode(append(text, ' '), []byte(prefix+value+"\n"))
	}
	text = slices.Insert(text, len(text)-12, '\r', '\n')
	for seed := range uint64(200) {
		random, scanner := rand.New(rand.NewPCG(seed, 0)), NewScanner(map[string][]string{"KEY": {value}})
		w := scanner.Over("/", nil)
		require.NoError(t, w.Entry(provider.Entry{Path: "file"}))
		for rest := text; len(rest) > 0; {
			n := min(len(rest), 1+random.IntN(1<<random.IntN(7)))
			require.NoError(t, w.Data(rest[:n]))
			rest = rest[n:]
		}
		require.Equal(t, []Finding{{"/file", "KEY", 6}}, scanner.Findings, "seed %d", seed)
	}
}

func TestMemoryIsSealedUnderItsOwnKey(t *testing.T) {
	dir := t.TempDir()
	c, err := New(dir, Options{})
	require.NoError(t, err)
	image := func(w provider.TreeWriter) error {
		return errors.Join(w.Entry(provider.Entry{Path: ".", Mode: fs.ModeDir}), w.Entry(provider.Entry{Path: "pages"}),
			w.Data([]byte(value)))
	}
	require.NoError(t, c.Do(t.Context(), func(tx *Tx) error {
		var taken []Snapshot
		var keys []string
		for range 2 {
			w := sealed.NewWriter(t.Context(), tx.Forest, nil)
			part := w.Part(MemoryPart)
			require.NoError(t, errors.Join(image(part), part.Close()))
			ref, identity, err := w.Finish()
			require.NoError(t, err)
			key := identity.String()
			s, err := tx.Record(Manifest{Kind: provider.Memory, Memory: &Memory{Sealed: ref}},
				&Secrets{Key: key, Engine: []byte(value)})
			require.NoError(t, err)
			taken, keys = append(taken, s), append(keys, key)
		}
		require.NoError(t, filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error {
			data, _ := os.ReadFile(path)
			assert.False(t, bytes.Contains(data, []byte(value)) || bytes.Contains(data, []byte(keys[0])), path)
			return nil
		}))
		scanner := NewScanner(map[string][]string{"KEY": {value}})
		require.NoError(t, tx.Unseal(t.Context(), taken[0], Secrets{Key: keys[0]}, MemoryPart, scanner.Over("/", nil)))
		assert.Len(t, scanner.Findings, 1)
		assert.Error(t, tx.Unseal(t.Context(), taken[0], Secrets{Key: keys[1]}, MemoryPart, scanner.Over("/", nil)))

		others, err := tx.WrappedKey(taken[1])
		require.NoError(t, err)
		_, err = tx.Unwrap(taken[0], others)
		assert.ErrorIs(t, err, objects.ErrCorrupt, "a key does not vouch for another manifest")

		require.NoError(t, tx.Delete(taken[0].ID))
		_, err = tx.SecretsOf(taken[0])
		assert.ErrorContains(t, err, "is missing")
		_, err = tx.SecretsOf(taken[1])
		return err
	}))
}

func TestNamesStayApartWhereCaseIsIgnored(t *testing.T) {
	var files []string
	for _, name := range []string{"a", "A", "a.", "a_", "a.b", "a.B", "A.b"} {
		require.NoError(t, CheckName(name))
		files = append(files, strings.ToLower(FileName(Volume, name)))
	}
	assert.Len(t, slices.Compact(slices.Sorted(slices.Values(files))), len(files))
	for _, name := range []string{"", ".", "..", "a/b", "-a", "a b", "a\n", strings.Repeat("a", 65)} {
		assert.Error(t, CheckName(name), name)
	}
}

// FuzzGuestStream checks that whatever a builder takes from a guest can be read back.
func FuzzGuestStream(f *testing.F) {
	var seed bytes.Buffer
	require.NoError(f, tree.Encode(&seed, func(w provider.TreeWriter) error {
		return errors.Join(w.Entry(provider.Entry{Path: ".", Mode: fs.ModeDir}),
			w.Entry(provider.Entry{Path: "d", Mode: fs.ModeDir, Opaque: true}),
			w.Entry(provider.Entry{Path: "d/f"}), w.Data([]byte("x")), w.Hole(9),
			w.Entry(provider.Entry{Path: "l", SameAs: "d/f"}), w.Entry(provider.Entry{Path: "gone", Removed: true}))
	}))
	f.Add(seed.Bytes(), true)
	c, err := New(f.TempDir(), Options{})
	require.NoError(f, err)
	f.Fuzz(func(t *testing.T, stream []byte, layer bool) {
		require.NoError(t, c.Do(t.Context(), func(tx *Tx) error {
			b := tx.NewBuilder()
			b.Layer = layer
			if tree.Decode(bytes.NewReader(stream), b) != nil {
				return nil //nolint:nilerr // it was refused
			}
			ref, err := tx.Finish(b, objects.Ref{})
			if err != nil || ref.IsZero() {
				return err
			}
			return tx.WriteTree(t.Context(), ref, "", tx.NewBuilder())
		}))
	})
}

func TestWhatCouldNotBeReadIsNotWritten(t *testing.T) {
	c, err := New(t.TempDir(), Options{})
	require.NoError(t, err)
	require.NoError(t, c.Do(t.Context(), func(tx *Tx) error {
		b := tx.NewBuilder()
		for path := "."; len(path) < 400; path = tree.Join(path, "d") {
			require.NoError(t, b.Entry(provider.Entry{Path: path, Mode: fs.ModeDir}))
		}
		deep, err := b.Over(merkle.Node{})
		require.NoError(t, err)
		deeper, err := tx.Graft(deep, strings.Repeat("d/", 100)+"d", deep)
		require.NoError(t, err)
		_, err = tx.PutTree(deeper)
		assert.ErrorIs(t, err, provider.ErrLimit)

		b = tx.NewBuilder()
		err = errors.Join(b.Entry(provider.Entry{Path: ".", Mode: fs.ModeDir}), b.Entry(provider.Entry{Path: "file"}))
		for i := 0; i <= tree.MaxElements/2 && err == nil; i++ {
			err = errors.Join(b.Data([]byte("x")), b.Hole(1))
		}
		require.NoError(t, err)
		_, err = tx.Finish(b, objects.Ref{})
		assert.ErrorIs(t, err, provider.ErrLimit)
		return nil
	}))
}

func TestOneTreeInTwoPlacesSharesNoFile(t *testing.T) {
	c, err := New(t.TempDir(), Options{})
	require.NoError(t, err)
	links := map[string]string{}
	require.NoError(t, c.Do(t.Context(), func(tx *Tx) error {
		b := tx.NewBuilder()
		require.NoError(t, errors.Join(b.Entry(provider.Entry{Path: ".", Mode: fs.ModeDir}),
			b.Entry(provider.Entry{Path: "x"}), b.Entry(provider.Entry{Path: "y", SameAs: "x"})))
		linked, err := b.Over(merkle.Node{})
		require.NoError(t, err)
		both, err := tx.Graft(linked, "again", linked)
		require.NoError(t, err)
		return tx.Write(t.Context(), both, tree.Rewrite(nil, func(e *provider.Entry) bool {
			links[e.Path] = e.SameAs
			return false
		}))
	}))
	assert.Equal(t, map[string]string{".": "", "again": "", "again/x": "", "again/y": "again/x", "x": "", "y": "x"}, links)
}

func TestACollectionLeavesAMarkThatIsBeingWritten(t *testing.T) {
	c := newCatalog(t)
	require.NoError(t, c.Init())
	draft := filepath.Join(c.dir, headsDir, "volume-data"+writerSuffix+hostfs.DraftMark+"1")
	require.NoError(t, os.WriteFile(draft, []byte("mark"), 0o600))
	_, _, err := c.Collect(t.Context(), time.Now())
	require.NoError(t, err)
	text, err := os.ReadFile(draft)
	require.NoError(t, err)
	assert.Equal(t, "mark", string(text))

	require.NoError(t, os.Chtimes(draft, time.Time{}, time.Now().Add(-2*time.Hour)))
	_, _, err = c.Collect(t.Context(), time.Now())
	require.NoError(t, err)
	assert.NoFileExists(t, draft)
}
