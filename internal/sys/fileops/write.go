package fileops

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path"
	"strconv"
	"strings"
	"sync"
	"syscall"
)

const (
	draftPrefix = ".sandbox-draft-"
	maxLinkHops = 40
)

// IsDraft reports whether name is the temporary file of a write in progress.
func IsDraft(name string) bool { return strings.HasPrefix(path.Base(name), draftPrefix) }

// DraftName returns a random name for a draft: a file that is renamed into place once it is complete.
func DraftName() string { return draftPrefix + strconv.FormatUint(rand.Uint64(), 36) }

// Write implements [provider.Files].
func (f Files) Write(ctx context.Context, name string, r io.Reader, mode fs.FileMode) error {
	name, old, err := followLinks(f.FS, f.Abs(name))
	if err != nil {
		return Cause(err)
	}
	if mode == 0 {
		mode = 0o644
		if old != nil {
			mode = old.Mode()
		}
	}
	if _, err := mkdirAll(f.FS, parent(name), 0o755); err != nil {
		return Cause(err)
	}
	return Cause(replace(f.FS, name, func(draft string) error {
		if err := create(f.FS, draft, contextReader{ctx, r}); err != nil {
			return err
		}
		if old != nil {
			uid, gid := Owner(old)
			if f.FS.Lchown(draft, uid, gid) != nil {
				// Only root can keep the owner, and these bits would change their meaning.
				mode &^= old.Mode() & (fs.ModeSetuid | fs.ModeSetgid)
			}
		}
		return f.FS.Chmod(draft, mode&ModeBits)
	}))
}

// followLinks returns the path that a write to name would reach, and the file there, which is nil if there is none.
func followLinks(fsys FS, name string) (string, fs.FileInfo, error) {
	for range maxLinkHops {
		if strings.HasSuffix(name, "/") {
			return "", nil, syscall.EISDIR
		}
		info, err := fsys.Lstat(name)
		switch {
		case errors.Is(err, fs.ErrNotExist):
			return name, nil, nil
		case err != nil:
			return "", nil, err
		case info.Mode()&fs.ModeSymlink == 0:
			return name, info, checkRegular(info)
		}
		target, err := fsys.Readlink(name)
		if err != nil {
			return "", nil, err
		}
		name = Files{Dir: parent(name)}.Abs(target)
	}
	return "", nil, syscall.ELOOP
}

// replace has prepare make a draft beside name, and moves the draft over name.
func replace(fsys FS, name string, prepare func(draft string) error) error {
	draft := join(parent(name), DraftName())
	if err := prepare(draft); err != nil {
		_ = fsys.Remove(draft) // the draft may not have been made
		return err
	}
	err := fsys.Rename(draft, name)
	if err == nil {
		return nil
	}
	if errors.Is(err, syscall.EBUSY) { // name is a mount point, as a Pod's /etc/hosts is
		err = overwrite(fsys, name, draft)
	}
	_ = fsys.Remove(draft) // err says all that matters
	return err
}

// overwrite copies source into the existing file name. Unlike a rename, that is not atomic.
func overwrite(fsys FS, name, source string) error {
	from, err := fsys.OpenFile(source, os.O_RDONLY, 0)
	if err != nil {
		return err
	}
	defer from.Close()
	to, err := fsys.OpenFile(name, os.O_WRONLY|os.O_TRUNC, 0)
	if err != nil {
		return err
	}
	_, copyErr := io.Copy(to, from)
	closeErr := to.Close()
	return errors.Join(copyErr, closeErr)
}

var copyBuffers = sync.Pool{New: func() any { return new([64 << 10]byte) }}

// create makes a private file that holds all of r, or makes nothing.
func create(fsys FS, name string, r io.Reader) error {
	file, err := fsys.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	buf := copyBuffers.Get().(*[64 << 10]byte)
	defer copyBuffers.Put(buf)
	_, copyErr := io.CopyBuffer(struct{ io.Writer }{file}, r, buf[:])
	closeErr := file.Close()
	err = cmp.Or(copyErr, closeErr)
	if err != nil {
		_ = fsys.Remove(name) // the first error says more
	}
	return err
}

// Sync implements [provider.Syncer].
func (f Files) Sync(_ context.Context, name string) error {
	file, err := f.FS.OpenFile(f.Abs(name), os.O_RDONLY|NonBlock, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	if syncer, ok := file.(interface{ Sync() error }); ok {
		return syncer.Sync()
	}
	return errors.ErrUnsupported
}
