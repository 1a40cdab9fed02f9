package jailfs

import (
	"io"
	"io/fs"
	"math"
	"os"
	"path"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

// A File is an open regular file or directory.
type File struct {
	fsys  *FS
	mount *mount
	// isWritable says that the file was opened for writing.
	isWritable bool

	// hostMu guards host and identity, which change when the file is copied up. A writer also holds fsys.mu, so
	// either lock is enough for reading them.
	hostMu   sync.RWMutex
	host     *os.File
	identity fs.FileInfo

	// The remaining fields are guarded by fsys.mu.

	// guest is the file's last known path in the guest.
	guest string
	// isUnlinked says that the file has lost its last name.
	isUnlinked bool
	appends    bool
	// syncedAt is the mount's generation when the file's name was last made durable, or zero.
	syncedAt uint64
	// sides holds what is left to list of a directory in a layer, once listed is set.
	sides  []side
	listed bool
}

// OpenFile implements [fileops.FS].
func (fsys *FS) OpenFile(name string, flag int, perm fs.FileMode) (fileops.File, error) {
	file, err := fsys.Open(name, flag, perm, true)
	if err != nil {
		return nil, err
	}
	return file, nil
}

// Open is like [os.OpenFile]. Unless follow is set, it refuses a link.
func (fsys *FS) Open(name string, flag int, perm fs.FileMode, follow bool) (*File, error) {
	return fsys.openWithLimit(MaxOpenFiles, name, flag, perm, follow)
}

// OpenRoot opens the root directory even if MaxOpenFiles are open. The caller must bound its calls.
func (fsys *FS) OpenRoot() (*File, error) {
	return fsys.openWithLimit(math.MaxInt, "/", os.O_RDONLY, 0, true)
}

// openWithLimit is Open, and fails with EMFILE if limit files are open.
func (fsys *FS) openWithLimit(limit int, name string, flag int, perm fs.FileMode, follow bool) (*File, error) {
	changes := flag&(os.O_WRONLY|os.O_RDWR|os.O_TRUNC|os.O_CREATE) != 0
	if changes {
		fsys.lockToChange()
	} else {
		fsys.mu.Lock()
	}
	defer fsys.mu.Unlock()
	exclusive := flag&os.O_CREATE != 0 && flag&os.O_EXCL != 0
	p, err := fsys.resolveLocked(name, follow && !exclusive)
	if err != nil {
		return nil, err
	}
	if len(fsys.open) >= limit {
		return nil, syscall.EMFILE
	}
	// Appending and truncating are done here, where they can be counted.
	access := flag&(os.O_WRONLY|os.O_RDWR) | fileops.NonBlock
	file := &File{fsys: fsys, mount: p.mount, guest: p.guest, appends: flag&os.O_APPEND != 0}
	file.isWritable = flag&(os.O_WRONLY|os.O_RDWR) != 0
	switch {
	case exclusive, p.info == nil && flag&os.O_CREATE != 0:
		err = fsys.createLocked(p, func(p location) error {
			file.host, err = p.OpenFile(p.rel, access|os.O_CREATE|os.O_EXCL, perm.Perm())
			return p.chownCreated(err)
		})
	case p.info == nil:
		err = syscall.ENOENT
	default:
		if err := fsys.checkOpen(p, p.info, flag); err != nil {
			return nil, err
		}
		if changes {
			if p, err = fsys.copyUpLocationLocked(p, flag&os.O_TRUNC != 0); err != nil {
				return nil, fileops.Cause(err)
			}
		}
		file.host, err = p.source().OpenFile(p.rel, access, 0)
	}
	if err != nil {
		return nil, fileops.Cause(err)
	}
	if err := file.finishOpenLocked(p, flag); err != nil {
		file.host.Close()
		return nil, fileops.Cause(err)
	}
	fsys.open[file] = struct{}{}
	return file, nil
}

// finishOpenLocked checks the host file that was opened at p, and truncates it if flag asks for that.
func (f *File) finishOpenLocked(p location, flag int) (err error) {
	if f.identity, err = f.host.Stat(); err != nil {
		return err
	}
	// In a bind, the host may have replaced the file since it was resolved.
	if err := f.fsys.checkOpen(p, f.identity, flag); err != nil {
		return err
	}
	if flag&os.O_TRUNC != 0 && f.identity.Size() > 0 {
		return f.truncateLocked(0)
	}
	return nil
}

// checkOpen returns an error unless the file that info describes may be opened at p with flag.
func (fsys *FS) checkOpen(p location, info fs.FileInfo, flag int) error {
	writes := flag&(os.O_WRONLY|os.O_RDWR|os.O_TRUNC) != 0
	switch mode := info.Mode(); {
	case mode&fs.ModeSymlink != 0:
		return syscall.ELOOP
	case !mode.IsRegular() && !mode.IsDir():
		return fileops.ErrNotRegular
	case writes && mode.IsDir():
		return syscall.EISDIR
	case writes && !p.writable:
		return syscall.EROFS
	case writes && fsys.isPrivileged(p, mode):
		return syscall.EPERM
	}
	return nil
}

func (f *File) Read(p []byte) (int, error) {
	f.hostMu.RLock()
	n, err := f.host.Read(p)
	f.hostMu.RUnlock()
	return n, f.convertError(err)
}

// ReadAt implements [io.ReaderAt].
func (f *File) ReadAt(p []byte, offset int64) (int, error) {
	if offset < 0 {
		return 0, syscall.EINVAL
	}
	f.hostMu.RLock()
	n, err := f.host.ReadAt(p, offset)
	f.hostMu.RUnlock()
	return n, f.convertError(err)
}

// convertError strips the host's path from err, or replaces err with the reason why the filesystem was closed.
func (f *File) convertError(err error) error {
	if err == nil {
		return nil
	}
	f.fsys.mu.Lock()
	defer f.fsys.mu.Unlock()
	if f.fsys.closed != nil {
		return f.fsys.closed
	}
	return fileops.Cause(err)
}

// Seek implements [io.Seeker].
func (f *File) Seek(offset int64, whence int) (int64, error) {
	f.fsys.mu.Lock() // without the lock, a seek could move a write that has already been charged
	defer f.fsys.mu.Unlock()
	f.stopListingLocked()
	return f.host.Seek(offset, whence)
}

// Stat describes the file.
func (f *File) Stat() (fs.FileInfo, error) {
	f.hostMu.RLock()
	defer f.hostMu.RUnlock()
	return f.host.Stat()
}

// Readdirnames is like [os.File.Readdirnames].
func (f *File) Readdirnames(n int) (names []string, _ error) {
	entries, err := f.ReadDir(n)
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names, err
}

// ReadDir is like [os.File.ReadDir].
func (f *File) ReadDir(n int) (entries []fs.DirEntry, err error) {
	if f.mount.lower == nil {
		return f.host.ReadDir(n)
	}
	f.fsys.mu.Lock()
	defer f.fsys.mu.Unlock()
	if !f.identity.IsDir() {
		return f.host.ReadDir(n)
	}
	rel := f.relLocked()
	if !f.listed {
		if f.sides, err = f.mount.openSides(rel); err != nil {
			return nil, err
		}
		f.listed = true
	}
	entries, f.sides, err = f.mount.readSides(rel, f.sides, n)
	if err == nil && n > 0 && len(entries) == 0 {
		err = io.EOF
	}
	return entries, err
}

// relLocked returns the file's last known path in its mount.
func (f *File) relLocked() string { return path.Join(".", strings.TrimPrefix(f.guest, f.mount.at)) }

// stopListingLocked makes the next ReadDir start from the beginning.
func (f *File) stopListingLocked() {
	closeSides(f.sides)
	f.sides = nil
	f.listed = false
}

// Chtimes is like [FS.Chtimes]. It does nothing once the file has lost its name.
func (f *File) Chtimes(atime, mtime time.Time) error {
	f.fsys.lockToChange()
	defer f.fsys.mu.Unlock()
	if p, err := f.fsys.findLocked(f.guest, false); err == nil && os.SameFile(p.info, f.identity) {
		return fileops.Cause(f.fsys.chtimesLocked(p, atime, mtime))
	}
	return f.fsys.closed
}

// SetAppend sets whether each write goes to the end.
func (f *File) SetAppend(appends bool) {
	f.fsys.mu.Lock()
	defer f.fsys.mu.Unlock()
	f.appends = appends
}

func (f *File) Write(p []byte) (n int, err error) {
	f.fsys.lockToChange()
	defer f.fsys.mu.Unlock()
	if f.fsys.closed != nil {
		return 0, f.fsys.closed
	}
	whence := io.SeekCurrent
	if f.appends {
		whence = io.SeekEnd
	}
	offset, err := f.host.Seek(0, whence)
	if err != nil {
		return 0, err
	}
	err = f.growLocked(offset+int64(len(p)), func() error {
		n, err = f.host.Write(p)
		return err
	})
	return n, err
}

// WriteAt implements [io.WriterAt].
func (f *File) WriteAt(p []byte, offset int64) (n int, err error) {
	if offset < 0 {
		return 0, syscall.EINVAL
	}
	f.fsys.lockToChange()
	defer f.fsys.mu.Unlock()
	err = f.growLocked(offset+int64(len(p)), func() error {
		n, err = f.host.WriteAt(p, offset)
		return err
	})
	return n, err
}

// Truncate sets the file's size.
func (f *File) Truncate(size int64) error {
	f.fsys.lockToChange()
	defer f.fsys.mu.Unlock()
	return f.truncateLocked(size)
}

func (f *File) truncateLocked(size int64) error {
	return f.growLocked(size, func() error { return f.host.Truncate(size) })
}

// growLocked charges the quota for the file to reach end, runs write, and refunds what the file did not use.
func (f *File) growLocked(end int64, write func() error) error {
	if end < 0 {
		return syscall.EINVAL
	}
	before, err := f.host.Stat()
	if err != nil {
		return err
	}
	paid := max(0, end-before.Size())
	if err := f.fsys.chargeLocked(f.mount, paid); err != nil {
		return err
	}
	err = write()
	if after, err := f.host.Stat(); err == nil {
		f.fsys.refundLocked(f.mount, before.Size()+paid-after.Size())
	}
	if err == nil && !f.isUnlinked {
		f.fsys.notifyLocked(f.guest, provider.FileWritten)
	}
	return fileops.Cause(err)
}

// Close implements [io.Closer].
func (f *File) Close() error {
	f.fsys.mu.Lock()
	defer f.fsys.mu.Unlock()
	if _, open := f.fsys.open[f]; !open || f.fsys.closed != nil {
		return nil
	}
	delete(f.fsys.open, f)
	f.fsys.noteClosedLocked(f)
	f.stopListingLocked()
	return f.host.Close()
}
