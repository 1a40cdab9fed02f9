package snapshot_test

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/snapshot"
)

// A forger writes archives by hand, with right hashes and any contents.
type forger struct{ blobs bytes.Buffer }

func (f *forger) put(data []byte) objects.Ref {
	ref := sha256.Sum256(data)
	_ = objects.WriteBlob(&f.blobs, objects.Blob{Ref: ref, Size: uint32(len(data)), Stored: data})
	return ref
}

func (f *forger) encode(value any) objects.Ref {
	data, _ := tree.Encoding.Marshal(value)
	return f.put(data)
}

func (f *forger) file(name string) merkle.Node {
	return merkle.Node{Name: name, Mode: 0o644, Extents: []merkle.Extent{{Size: 5, Ref: f.put([]byte("owned"))}}}
}

func (f *forger) dir(name string, children ...merkle.Node) merkle.Node {
	dir := merkle.Node{Name: name, Mode: fs.ModeDir | 0o755, List: f.encode(children)}
	for _, child := range children {
		below, name := child.Below, int64(len(child.Name))
		dir.Below.Entries += 1 + below.Entries
		dir.Below.Bytes += below.Bytes + 5*int64(len(child.Extents))
		dir.Below.Weight += 256 + name + int64(len(child.Target)+64*len(child.Extents)) +
			below.Weight + (name+1)*below.Entries
		dir.Below.Height = max(dir.Below.Height, below.Height+1)
		for name, value := range child.Xattrs {
			dir.Below.Weight += int64(64 + len(name) + len(value))
		}
	}
	return dir
}

func (f *forger) archive(top merkle.Node, version int) []byte {
	manifest, _ := json.Marshal(map[string]any{"version": version, "kind": "directory", "root": f.encode(top)})
	archive := []byte("sandbox snapshot archive 1\n")
	for _, part := range [][]byte{fmt.Appendf(nil, "%.20x", sha256.Sum256(manifest)), manifest, nil} {
		archive = append(binary.BigEndian.AppendUint32(archive, uint32(len(part))), part...)
	}
	_ = objects.WriteBlob(&f.blobs, objects.Blob{})
	return append(archive, f.blobs.Bytes()...)
}

func TestACraftedArchiveIsRefused(t *testing.T) {
	s, outside := newStore(t, snapshot.Options{}), t.TempDir()
	link := merkle.Node{Name: "l", Mode: fs.ModeSymlink | 0o777, Target: outside}
	nest := func(f *forger, levels int, names ...string) merkle.Node {
		inner := f.file("")
		for range levels {
			var children []merkle.Node
			for _, inner.Name = range names {
				children = append(children, inner)
			}
			inner = f.dir("", children...)
		}
		return inner
	}
	for name, forge := range map[string]func(*forger) merkle.Node{
		"a parent's name":       func(f *forger) merkle.Node { return f.dir("", f.dir("..", f.file("x"))) },
		"a path for a name":     func(f *forger) merkle.Node { return f.dir("", link, f.file("l/x")) },
		"a link and a namesake": func(f *forger) merkle.Node { return f.dir("", link, f.dir("l", f.file("x"))) },
		"a link with children": func(f *forger) merkle.Node {
			both := f.dir("l", f.file("x"))
			both.Mode, both.Target = link.Mode, link.Target
			return f.dir("", both)
		},
		"a link for the top":  func(*forger) merkle.Node { return link },
		"a billion files":     func(f *forger) merkle.Node { return nest(f, 30, "a", "b") },
		"no end to its depth": func(f *forger) merkle.Node { return nest(f, 1000, "a") },
		"gigabytes of link targets": func(f *forger) merkle.Node {
			inner := f.dir("", merkle.Node{Name: "l", Mode: fs.ModeSymlink, Target: strings.Repeat("x", 4000)})
			for range 19 {
				twin := inner
				inner.Name, twin.Name = "a", "b"
				inner = f.dir("", inner, twin)
			}
			return inner
		},
		"a billion in disguise": func(f *forger) merkle.Node {
			top := nest(f, 30, "a", "b")
			top.Below = merkle.Totals{Entries: 2, Weight: 514, Height: 1}
			return top
		},
		"a hash without its bytes": func(f *forger) merkle.Node {
			s.save(treeOf(t, map[string][]byte{"private": []byte("yours")}))
			return f.dir("", merkle.Node{Name: "x", Extents: []merkle.Extent{{Size: 5, Ref: sha256.Sum256([]byte("yours"))}}})
		},
	} {
		f := new(forger)
		_, err := s.Import(t.Context(), bytes.NewReader(f.archive(forge(f), 1)))
		assert.True(t, errors.Is(err, snapshot.ErrCorrupt) || errors.Is(err, snapshot.ErrLimit), "%s: %v", name, err)
	}
	left, err := os.ReadDir(outside)
	require.NoError(t, err)
	assert.Empty(t, left)

	f := new(forger)
	_, err = s.Import(t.Context(), bytes.NewReader(f.archive(f.dir("", f.file("x")), 3)))
	assert.ErrorContains(t, err, "upgrade")

	// What is well formed is taken, without the attributes that a host would obey.
	f = new(forger)
	marked := f.dir("d", link, f.file("x"))
	marked.Xattrs = map[string][]byte{"user.overlay.redirect": []byte("/etc"), "trusted.overlay.opaque": []byte("y")}
	id, err := s.Import(t.Context(), bytes.NewReader(f.archive(f.dir("", marked), 1)))
	require.NoError(t, err)
	dir, err := s.extract(id)
	require.NoError(t, err)
	size, err := unix.Listxattr(filepath.Join(dir, "d"), nil)
	require.NoError(t, err)
	assert.Zero(t, size)
}

func TestAnArchiveCannotExpandPastTheLimit(t *testing.T) {
	roomy, tight := newStore(t, snapshot.Options{}), newStore(t, snapshot.Options{MaxSize: 1 << 20})
	var archive bytes.Buffer
	zeros := treeOf(t, map[string][]byte{"zeros": make([]byte, 64<<20)})
	require.NoError(t, roomy.Export(t.Context(), roomy.save(zeros), &archive))
	require.Less(t, archive.Len(), 10_000)
	_, err := tight.Import(t.Context(), &archive)
	assert.ErrorIs(t, err, snapshot.ErrLimit)
	assert.Empty(t, tight.packs())
}

func TestAnArchiveThatIsNotWholeLeavesNothing(t *testing.T) {
	f, s := new(forger), newStore(t, snapshot.Options{})
	whole := f.archive(f.dir("", f.file("x")), 1)
	for i := range whole {
		flipped := slices.Clone(whole)
		flipped[i] ^= 1
		for _, damaged := range [][]byte{whole[:i], flipped} {
			_, err := s.Import(t.Context(), bytes.NewReader(damaged))
			require.ErrorIs(t, err, snapshot.ErrCorrupt, "at byte %d", i)
		}
	}
	assert.Empty(t, s.packs())
}

// FuzzDirectory gives a directory's list the right hash, which a fuzzer could not find.
func FuzzDirectory(f *testing.F) {
	seed, _ := tree.Encoding.Marshal([]merkle.Node{
		{Name: "a", Mode: fs.ModeSymlink, Target: ".."},
		{Name: "b", Extents: []merkle.Extent{{Size: 9}}},
	})
	f.Add(seed, int64(580))
	f.Fuzz(func(t *testing.T, list []byte, weight int64) {
		s, forge := newStore(t, snapshot.Options{MaxSize: 1 << 20}), new(forger)
		top := merkle.Node{
			Mode: fs.ModeDir | 0o755, List: forge.put(list), Below: merkle.Totals{Entries: 2, Weight: weight, Height: 1},
		}
		if id, err := s.Import(t.Context(), bytes.NewReader(forge.archive(top, 1))); err == nil {
			dir, _ := s.extract(id)
			beside, err := os.ReadDir(filepath.Dir(dir))
			require.NoError(t, err)
			require.LessOrEqual(t, len(beside), 1)
		}
	})
}
