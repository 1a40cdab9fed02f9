//go:build linux

package guest

import (
	"context"
	"io/fs"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/search"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

// files implements [provider.Files] for one user.
type files struct {
	fileops.Files
	user identity
}

// Search implements [provider.Searcher].
func (f files) Search(ctx context.Context, top string, s provider.Search, found func(provider.Match) error) error {
	return search.Run(ctx, f.Files, top, s, found)
}

// userFS is the guest's filesystem as one user sees it. The kernel checks that user's permissions.
type userFS struct {
	user identity
	// change calls act as the user, after waiting until the guest is not frozen.
	change func(act func() error) error
}

func (u userFS) OpenFile(name string, flag int, perm fs.FileMode) (fileops.File, error) {
	var file *os.File
	do := u.user.do
	if flag&(os.O_WRONLY|os.O_RDWR) != 0 {
		do = u.change
	}
	err := do(func() (err error) {
		file, err = os.OpenFile(name, flag, perm)
		return err
	})
	if err != nil {
		return nil, err
	}
	return file, nil
}

func (u userFS) Stat(name string) (fs.FileInfo, error) {
	return queryAs(u.user, func() (fs.FileInfo, error) { return os.Stat(name) })
}

func (u userFS) Lstat(name string) (fs.FileInfo, error) {
	return queryAs(u.user, func() (fs.FileInfo, error) { return os.Lstat(name) })
}

func (u userFS) Readlink(name string) (string, error) {
	return queryAs(u.user, func() (string, error) { return os.Readlink(name) })
}

func (u userFS) Mkdir(name string, perm fs.FileMode) error {
	return u.change(func() error { return os.Mkdir(name, perm) })
}

func (u userFS) Remove(name string) error {
	// A draft is in no snapshot, so its removal need not wait for a thaw. It must go even if the call was cancelled.
	if fileops.IsDraft(name) {
		return u.user.do(func() error { return os.Remove(name) })
	}
	return u.change(func() error { return os.Remove(name) })
}

func (u userFS) Rename(from, to string) error {
	return u.change(func() error { return os.Rename(from, to) })
}

func (u userFS) Chmod(name string, mode fs.FileMode) error {
	return u.change(func() error {
		if err := os.Chmod(name, mode); err != nil {
			return err
		}
		return checkNotRefused(name, mode)
	})
}

// checkNotRefused fails if the host has refused to make a file in a bind setuid or setgid, which gVisor does not
// report.
func checkNotRefused(name string, mode fs.FileMode) error {
	if mode&(fs.ModeSetuid|fs.ModeSetgid) == 0 {
		return nil
	}
	info, err := os.Stat(name)
	if err != nil {
		return err
	}
	if info.Mode()&fileops.ModeBits != mode {
		return &fs.PathError{Op: "chmod", Path: name, Err: unix.EPERM}
	}
	return nil
}

func (u userFS) Lchown(name string, uid, gid int) error {
	return u.change(func() error { return syscall.Lchown(name, uid, gid) })
}

func (u userFS) Chtimes(name string, atime, mtime time.Time) error {
	return u.change(func() error { return os.Chtimes(name, atime, mtime) })
}

func (u userFS) Symlink(target, name string) error {
	return u.change(func() error { return os.Symlink(target, name) })
}

func (u userFS) Link(target, name string) error {
	return u.change(func() error { return os.Link(target, name) })
}
