package fileops

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"
	"syscall"
	"time"

	"github.com/sandbox/sandbox/provider"
)

// MaxEntries is the most entries that List returns, or Unpack takes.
const MaxEntries = 1 << 20

// ErrNotRegular is returned for a device, FIFO or socket.
var ErrNotRegular = fmt.Errorf("%w: not a regular file", fs.ErrInvalid)

// Files implements all of [provider.Files] but Watch.
type Files struct {
	FS FS
	// Dir is where relative paths start.
	Dir string
}

// Abs resolves name against Dir.
func (f Files) Abs(name string) string {
	if strings.HasPrefix(name, "/") {
		return name
	}
	return join(f.Dir, name)
}

// Open implements [provider.Files].
func (f Files) Open(ctx context.Context, name string, offset int64) (io.ReadCloser, provider.FileInfo, error) {
	file, info, err := OpenRegular(f.FS, f.Abs(name))
	if err != nil {
		return nil, provider.FileInfo{}, Cause(err)
	}
	if offset != 0 {
		if _, err := file.Seek(offset, io.SeekStart); err != nil {
			file.Close()
			return nil, provider.FileInfo{}, Cause(err)
		}
	}
	return struct {
		io.Reader
		io.Closer
	}{contextReader{ctx, file}, file}, describe(name, info), nil
}

// OpenRegular opens a regular file for reading, and refuses anything else without blocking.
func OpenRegular(fsys FS, name string) (File, fs.FileInfo, error) {
	file, err := fsys.OpenFile(name, os.O_RDONLY|NonBlock, 0)
	if err != nil {
		return nil, nil, err
	}
	info, err := file.Stat()
	if err != nil {
		file.Close()
		return nil, nil, err
	}
	if err := checkRegular(info); err != nil {
		file.Close()
		return nil, nil, err
	}
	return file, info, nil
}

func checkRegular(info fs.FileInfo) error {
	switch {
	case info.IsDir():
		return syscall.EISDIR
	case !info.Mode().IsRegular():
		return ErrNotRegular
	}
	return nil
}

func describe(name string, info fs.FileInfo) provider.FileInfo {
	uid, gid := Owner(info)
	return provider.FileInfo{
		Name: path.Base(name), Size: info.Size(), Mode: info.Mode(), ModTime: info.ModTime(), UID: uid, GID: gid,
	}
}

// Stat implements [provider.Files].
func (f Files) Stat(_ context.Context, name string, followLink bool) (provider.FileInfo, error) {
	stat := f.FS.Lstat
	if followLink {
		stat = f.FS.Stat
	}
	info, err := stat(f.Abs(name))
	if err != nil {
		return provider.FileInfo{}, Cause(err)
	}
	described := describe(name, info)
	if reader, ok := f.FS.(AttributeReader); ok && (info.IsDir() || info.Mode().IsRegular()) {
		described.Attributes = reader.Attributes(f.Abs(name))
	}
	if info.Mode()&fs.ModeSymlink != 0 {
		described.LinkTarget, err = f.FS.Readlink(f.Abs(name))
		if errors.Is(err, fs.ErrPermission) {
			err = nil // as in /proc, where the link is there but its target is private
		}
	}
	return described, Cause(err)
}

// List implements [provider.Files].
func (f Files) List(ctx context.Context, dir string) ([]provider.FileInfo, error) {
	var list []provider.FileInfo
	err := eachName(ctx, f.FS, f.Abs(dir), func(name string) error {
		if len(list) == MaxEntries {
			return fmt.Errorf("%w: more than %d entries", provider.ErrLimit, MaxEntries)
		}
		info, err := f.Stat(ctx, join(dir, name), false)
		if errors.Is(err, fs.ErrNotExist) {
			return nil // removed meanwhile
		}
		list = append(list, info)
		return err
	})
	if err != nil {
		return nil, Cause(err)
	}
	return list, nil
}

// Mkdir implements [provider.Files].
func (f Files) Mkdir(_ context.Context, dir string, mode fs.FileMode) error {
	created, err := mkdirAll(f.FS, f.Abs(dir), mode.Perm())
	if created {
		err = f.FS.Chmod(f.Abs(dir), mode&ModeBits) // whatever the umask
	}
	return Cause(err)
}

// mkdirAll makes dir with perm, and its missing parents with 0o755. created says that dir itself is new.
func mkdirAll(fsys FS, dir string, perm fs.FileMode) (created bool, err error) {
	info, err := fsys.Stat(dir)
	if errors.Is(err, fs.ErrNotExist) && parent(dir) != dir {
		if _, err := mkdirAll(fsys, parent(dir), 0o755); err != nil {
			return false, err
		}
		if err = fsys.Mkdir(dir, perm); !errors.Is(err, fs.ErrExist) {
			return err == nil, err
		}
		info, err = fsys.Stat(dir)
	}
	if err == nil && !info.IsDir() {
		err = syscall.ENOTDIR
	}
	return false, err
}

// Rename implements [provider.Files].
func (f Files) Rename(_ context.Context, from, to string) error {
	return Cause(f.FS.Rename(f.Abs(from), f.Abs(to)))
}

// Remove implements [provider.Files].
func (f Files) Remove(ctx context.Context, name string, recursive bool) error {
	if !recursive {
		return Cause(f.FS.Remove(f.Abs(name)))
	}
	// Such a path cannot be removed itself, so emptying the directory is surely a mistake.
	if base := path.Base(name); base == "/" || base == "." || base == ".." {
		return syscall.EINVAL
	}
	return Cause(removeAll(ctx, f.FS, strings.TrimRight(f.Abs(name), "/")))
}

// removeAll removes name and everything below it. It follows no link.
func removeAll(ctx context.Context, fsys FS, name string) error {
	err := fsys.Remove(name)
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if info, statErr := fsys.Lstat(name); statErr != nil || !info.IsDir() {
		return err
	}
	// Removal may reorder a directory that is being read, so go round again.
	for removed := true; removed; {
		removed = false
		err := eachName(ctx, fsys, name, func(child string) error {
			removed = true
			return removeAll(ctx, fsys, join(name, child))
		})
		if err != nil {
			return err
		}
	}
	return fsys.Remove(name)
}

// Chmod implements [provider.Files].
func (f Files) Chmod(_ context.Context, name string, mode fs.FileMode) error {
	return Cause(f.FS.Chmod(f.Abs(name), mode&ModeBits))
}

// Chown implements [provider.Files].
func (f Files) Chown(_ context.Context, name string, uid, gid int) error {
	return Cause(f.FS.Lchown(f.Abs(name), uid, gid))
}

// SetModTime implements [provider.TimeSetter].
func (f Files) SetModTime(_ context.Context, name string, modified time.Time) error {
	return Cause(f.FS.Chtimes(f.Abs(name), modified, modified))
}

// Symlink implements [provider.Files].
func (f Files) Symlink(_ context.Context, target, name string) error {
	return Cause(f.FS.Symlink(target, f.Abs(name)))
}

// Link implements [provider.Files].
func (f Files) Link(_ context.Context, target, name string) error {
	return Cause(f.FS.Link(f.Abs(target), f.Abs(name)))
}
