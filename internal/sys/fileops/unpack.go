package fileops

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/sandbox/sandbox/provider"
)

const (
	maxPath     = 4096
	maxDirBytes = 64 << 20
	// entryCost is charged for every entry, since each takes a block or an inode.
	entryCost = 4096
)

// Unpack implements [provider.Files].
func (f Files) Unpack(ctx context.Context, dir string, r io.Reader) error {
	return f.unpack(ctx, dir, r, math.MaxInt64, 0)
}

// UnpackWithin is Unpack for an archive that may be hostile, and may expand to at most limit bytes. Entries get
// the caller's ownership, no special mode bits and no write permission for others, and an existing file is
// replaced whole or not at all. f.FS must keep links from leading out.
func (f Files) UnpackWithin(ctx context.Context, dir string, r io.Reader, limit int64) error {
	return f.unpack(ctx, dir, r, limit, 0o022)
}

func (f Files) unpack(ctx context.Context, dir string, r io.Reader, limit int64, umask fs.FileMode) error {
	u := unpacker{fsys: f.FS, umask: umask, root: f.Abs(dir), archive: tar.NewReader(contextReader{ctx, r})}
	room := limit
	for entries := 0; ; entries++ {
		header, err := u.archive.Next()
		if errors.Is(err, io.EOF) {
			return u.finishDirs()
		}
		if err != nil {
			return err
		}
		if entries == MaxEntries {
			return fmt.Errorf("%w: more than %d entries", provider.ErrLimit, MaxEntries)
		}
		room -= entryCost
		if header.Size < 0 || header.Size > room {
			return fmt.Errorf("%w: more than %d bytes", provider.ErrLimit, limit)
		}
		room -= header.Size
		if err := u.add(header); err != nil {
			return entryError(header.Name, err)
		}
	}
}

// An unpacker extracts a tar archive into root. dirBytes is the total length of the names in newDirs.
type unpacker struct {
	fsys     FS
	root     string
	archive  *tar.Reader
	umask    fs.FileMode
	newDirs  []newDir
	dirBytes int
}

// A newDir is a directory that the archive has created. It gets its mode and time last, since the mode may
// forbid creating its children.
type newDir struct {
	name    string
	perm    fs.FileMode
	modTime time.Time
}

// resolve returns where an archive's path goes, and refuses a path that leaves the root.
func (u *unpacker) resolve(name string) (string, error) {
	if len(name) > maxPath {
		return "", fmt.Errorf("%w: the path has more than %d bytes", provider.ErrLimit, maxPath)
	}
	if !filepath.IsLocal(name) {
		return "", fmt.Errorf("%w: the path leaves the directory", fs.ErrInvalid)
	}
	name = path.Clean(name)
	if name == "." {
		return u.root, nil
	}
	return join(u.root, name), nil
}

// add extracts one entry. If the name exists, the entry is built as a draft and renamed over it.
func (u *unpacker) add(header *tar.Header) error {
	name, err := u.resolve(header.Name)
	if err != nil {
		return err
	}
	perm := fs.FileMode(header.Mode).Perm() &^ u.umask
	var build func(name string) error
	switch header.Typeflag {
	case tar.TypeDir:
		return u.addDir(newDir{name, perm, header.ModTime})
	case tar.TypeSymlink:
		build = func(name string) error { return u.fsys.Symlink(header.Linkname, name) }
	case tar.TypeLink:
		target, err := u.resolve(header.Linkname)
		if err != nil {
			return err
		}
		build = func(name string) error { return u.fsys.Link(target, name) }
	case tar.TypeReg:
		build = func(name string) error {
			if err := create(u.fsys, name, u.archive); err != nil {
				return err
			}
			return u.setAttributes(name, perm, header.ModTime)
		}
	default:
		return ErrNotRegular
	}
	if err := build(name); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return replace(u.fsys, name, build)
}

// addDir makes a directory unless it exists.
func (u *unpacker) addDir(dir newDir) error {
	// Only the root brings parents with it, so that every directory is counted.
	if dir.name != u.root {
		if _, err := u.fsys.Stat(parent(dir.name)); err != nil {
			return err
		}
	}
	created, err := mkdirAll(u.fsys, dir.name, dir.perm|0o700)
	if !created {
		return err
	}
	u.dirBytes += len(dir.name)
	if u.dirBytes > maxDirBytes {
		return fmt.Errorf("%w: too many directories", provider.ErrLimit)
	}
	dir.name = strings.Clone(dir.name) // a substring would keep the whole header in memory
	u.newDirs = append(u.newDirs, dir)
	return nil
}

// finishDirs gives the new directories their modes and times, children first.
func (u *unpacker) finishDirs() error {
	for _, dir := range slices.Backward(u.newDirs) {
		if err := u.setAttributes(dir.name, dir.perm, dir.modTime); err != nil {
			return entryError(dir.name, err)
		}
	}
	return nil
}

func (u *unpacker) setAttributes(name string, perm fs.FileMode, modTime time.Time) error {
	if err := u.fsys.Chtimes(name, modTime, modTime); err != nil {
		return err
	}
	return u.fsys.Chmod(name, perm)
}
