package far

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"time"

	"github.com/sandbox/sandbox/internal/proto/via"
	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// These directories are in the cache.
const (
	// chunksDir has each chunk that a near side has sent, named by its hash.
	chunksDir = "remote/chunks"
	// treesDir has a directory for each tree, named for its contents. The tree itself is treeName in that, so that
	// what an engine puts beside the tree goes with it.
	treesDir = "remote/trees"
	treeName = "tree"
	// ownersName, beside a tree, lists the files whose owners a holder without root could only mark.
	ownersName = "owners"
	// keysDir has, for each [via.Tree], a file with the name of its directory.
	keysDir = "remote/keys"
)

// A chunkStore is a directory of chunks. It implements [via.ChunkStore].
type chunkStore string

func (dir chunkStore) path(hash via.Hash) string {
	return filepath.Join(string(dir), hex.EncodeToString(hash[:]))
}

func (dir chunkStore) Get(hash via.Hash) []byte {
	_ = os.Chtimes(dir.path(hash), time.Time{}, time.Now()) // it only delays a trim
	chunk, _ := os.ReadFile(dir.path(hash))                 // the reader checks what it gets
	return chunk
}

func (dir chunkStore) Put(hash via.Hash, chunk []byte) {
	if os.MkdirAll(string(dir), 0o700) == nil {
		_ = os.WriteFile(dir.path(hash), chunk, 0o600) // a chunk that is lost is sent again
	}
}

func keyPath(dirs provider.Dirs, t via.Tree) string {
	return filepath.Join(dirs.Cache, keysDir, fmt.Sprintf("%x", sha256.Sum256(fmt.Append(nil, t))))
}

// findTree returns the path of a tree, and keeps that for the sandbox in dirs. The path is empty if there is no such
// tree.
func findTree(ctx context.Context, dirs provider.Dirs, t via.Tree) (string, error) {
	name, _ := os.ReadFile(keyPath(dirs, t)) // the tree may be new
	if len(name) != hex.EncodedLen(sha256.Size) {
		return "", nil
	}
	entry := filepath.Join(dirs.Cache, treesDir, string(name))
	if err := cache.Hold(ctx, dirs, entry, keyPath(dirs, t)); err != nil {
		return "", err
	}
	path := filepath.Join(entry, treeName)
	if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	return path, nil
}

// putTree is like findTree, for the tree in a stream.
func putTree(ctx context.Context, dirs provider.Dirs, t via.Tree, stream io.Reader) (path string, _ error) {
	for _, dir := range []string{treesDir, keysDir} {
		if err := os.MkdirAll(filepath.Join(dirs.Cache, dir), 0o700); err != nil {
			return "", err
		}
	}
	err := cache.InDraft(dirs.Cache, func(draft string) error {
		fresh := filepath.Join(draft, "entry")
		name, err := extract(fresh, t.IsLayer, stream)
		if err != nil {
			return err
		}
		entry := filepath.Join(dirs.Cache, treesDir, name)
		path = filepath.Join(entry, treeName)
		if err := cache.Hold(ctx, dirs, entry); err != nil {
			return err
		}
		if err := publish(fresh, entry); err != nil || t.Key == "" {
			return err
		}
		return hostfs.WriteFile(keyPath(dirs, t), []byte(name))
	})
	return path, err
}

// extract makes a new entry of treesDir at the path entry, out of a stream, and returns a name for its contents.
func extract(entry string, isLayer bool, stream io.Reader) (name string, _ error) {
	dir := filepath.Join(entry, treeName)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return "", err
	}
	isPrivileged := hostfs.Privileged()
	var owned []wire.Owner
	noteOwner := func(e *provider.Entry) bool {
		if !isPrivileged && (e.UID != 0 || e.GID != 0) {
			owned = append(owned, wire.Owner{Path: e.Path, Mode: e.Mode, UID: e.UID, GID: e.GID})
		}
		return true
	}
	hash := sha256.New()
	fmt.Fprintln(hash, isLayer)
	opts := tree.ExtractOptions{Privileged: isPrivileged, MarkOwners: !isPrivileged, Layer: isLayer, Over: !isLayer}
	err := tree.Extract(dir, opts, func(w provider.TreeWriter) error {
		return tree.Decode(io.TeeReader(stream, hash), tree.Rewrite(w, noteOwner))
	})
	if err != nil {
		return "", err
	}
	owners, err := tree.Encoding.Marshal(owned)
	if err != nil {
		return "", err
	}
	return hex.EncodeToString(hash.Sum(nil)), os.WriteFile(filepath.Join(entry, ownersName), owners, 0o600)
}

// publish renames fresh to entry, unless that exists.
func publish(fresh, entry string) error {
	if _, err := os.Stat(entry); err == nil {
		return nil
	}
	if err := hostfs.SyncTree(fresh); err != nil { // nothing verifies the files after a power cut
		return err
	}
	if err := os.Rename(fresh, entry); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil // another holder was first
}

// ownersPerRequest bounds one request to the guest.
const ownersPerRequest = 256

// restoreOwners has the guest give the layer that it sees at dir the owners that a holder without root could only mark.
func (s *held) restoreOwners(ctx context.Context, layer, dir string) error {
	caps, _ := s.engine.Capabilities(ctx) // the engine has been probed
	if layer == "" || hostfs.Privileged() || !caps.Has(provider.Users) {
		return nil
	}
	if reader, ok := s.instance.(tree.OwnerMarkReader); ok && reader.ReadsOwnerMarks() {
		return nil
	}
	saver, err := as[provider.Saver](s.instance)
	if err != nil {
		return err
	}
	listed, err := os.ReadFile(filepath.Join(filepath.Dir(layer), ownersName))
	if err != nil {
		return err
	}
	var owners []wire.Owner
	if err := tree.Decoding.Unmarshal(listed, &owners); err != nil {
		return err
	}
	for batch := range slices.Chunk(owners, ownersPerRequest) {
		var files []provider.Entry
		for _, o := range batch {
			files = append(files, provider.Entry{Path: path.Join(dir, o.Path), Mode: o.Mode, UID: o.UID, GID: o.GID})
		}
		if err := saver.Chown(ctx, files); err != nil {
			return err
		}
	}
	return nil
}
