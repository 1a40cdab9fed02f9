package wasm

import (
	"io/fs"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/tetratelabs/wazero/experimental/sys"
	wazerosys "github.com/tetratelabs/wazero/sys"

	"github.com/sandbox/sandbox/internal/engine/jailfs"
)

// A wasiFS is one command's view of the sandbox's files. A command has one thread.
type wasiFS struct {
	fsys *jailfs.FS
	open map[*wasiFile]struct{}
	// hasRoot is set once wazero has opened the root, which it does before any other file.
	hasRoot bool
	// exactErrno is left for [guard] by the call in progress.
	exactErrno uint64
}

var openFlags = map[sys.Oflag]int{
	sys.O_RDWR: os.O_RDWR, sys.O_WRONLY: os.O_WRONLY,
	sys.O_APPEND: os.O_APPEND, sys.O_CREAT: os.O_CREATE, sys.O_EXCL: os.O_EXCL, sys.O_TRUNC: os.O_TRUNC,
}

// WASI has no modes, so new files and directories get fileMode and dirMode.
const fileMode, dirMode = 0o644, 0o755

func (w *wasiFS) OpenFile(path string, flag sys.Oflag, _ fs.FileMode) (sys.File, sys.Errno) {
	file, err := w.openFile(path, flag)
	if err != nil {
		return nil, w.errno(err)
	}
	opened := &wasiFile{fs: w, file: file, appends: flag&sys.O_APPEND != 0, syncs: flag&(sys.O_SYNC|sys.O_DSYNC) != 0}
	w.open[opened] = struct{}{}
	return opened, 0
}

// openFile translates wazero's flags, and opens a file in the jail.
func (w *wasiFS) openFile(path string, flag sys.Oflag) (*jailfs.File, error) {
	switch {
	case path == "." && !w.hasRoot:
		w.hasRoot = true
		return w.fsys.OpenRoot() // wazero traps if this fails
	case flag&sys.O_CREAT != 0 && strings.HasSuffix(path, "/"):
		return nil, syscall.EISDIR
	case flag&sys.O_DIRECTORY != 0 && flag&sys.O_TRUNC != 0 && w.isNonDir(path): // wazero looks only afterwards
		return nil, syscall.ENOTDIR
	}
	var hostFlag int
	for from, to := range openFlags {
		if flag&from != 0 {
			hostFlag |= to
		}
	}
	return w.fsys.Open(path, hostFlag, fileMode, flag&sys.O_NOFOLLOW == 0)
}

// isNonDir reports whether something other than a directory has that name. A link to a directory is not a directory.
func (w *wasiFS) isNonDir(path string) bool {
	info, err := w.fsys.Lstat(strings.TrimSuffix(path, "/"))
	return err == nil && !info.IsDir()
}

// closeAll closes the files that are still open, as they are if a module fails before wazero takes charge of them.
func (w *wasiFS) closeAll() {
	for file := range w.open {
		_ = file.Close() // nobody is left to tell
	}
}

// describe converts the result of a stat call, and leaves out the hard links that the guest has removed.
func (w *wasiFS) describe(info fs.FileInfo, err error) (wazerosys.Stat_t, sys.Errno) {
	if err != nil {
		return wazerosys.Stat_t{}, w.errno(err)
	}
	stat := wazerosys.NewStat_t(info)
	stat.Nlink -= min(stat.Nlink, w.fsys.RemovedNames(info))
	return stat, 0
}

func (w *wasiFS) Stat(path string) (wazerosys.Stat_t, sys.Errno) {
	return w.describe(w.fsys.Stat(path))
}

func (w *wasiFS) Lstat(path string) (wazerosys.Stat_t, sys.Errno) {
	return w.describe(w.fsys.Lstat(path))
}

func (w *wasiFS) Mkdir(path string, _ fs.FileMode) sys.Errno {
	return w.errno(w.fsys.Mkdir(path, dirMode))
}

func (w *wasiFS) Chmod(path string, mode fs.FileMode) sys.Errno {
	return w.errno(w.fsys.Chmod(path, mode))
}

func (w *wasiFS) Rename(from, to string) sys.Errno {
	if (strings.HasSuffix(from, "/") || strings.HasSuffix(to, "/")) && (w.isNonDir(from) || w.isNonDir(to)) {
		return sys.ENOTDIR
	}
	return w.errno(w.fsys.Replace(from, to))
}

func (w *wasiFS) Link(from, to string) sys.Errno { return w.errno(w.fsys.Link(from, to)) }

func (w *wasiFS) Symlink(target, path string) sys.Errno {
	return w.errno(w.fsys.Symlink(strings.Clone(target), path)) // target points into the guest's memory
}

func (w *wasiFS) Readlink(path string) (string, sys.Errno) {
	target, err := w.fsys.Readlink(path)
	return target, w.errno(err)
}

func (w *wasiFS) Rmdir(path string) sys.Errno  { return w.remove(path, true, sys.ENOTDIR) }
func (w *wasiFS) Unlink(path string) sys.Errno { return w.remove(path, false, sys.EISDIR) }

// remove removes a directory if wantDir is set, and otherwise anything else. The other kind gives wrongKind.
func (w *wasiFS) remove(path string, wantDir bool, wrongKind sys.Errno) sys.Errno {
	if strings.HasSuffix(path, "/") && w.isNonDir(path) {
		return sys.ENOTDIR
	}
	if info, err := w.fsys.Lstat(path); err == nil && info.IsDir() != wantDir {
		return wrongKind
	}
	return w.errno(w.fsys.Remove(path))
}

func (w *wasiFS) Utimens(path string, atime, mtime int64) sys.Errno {
	return w.errno(w.fsys.Chtimes(path, timeOrOmit(atime), timeOrOmit(mtime)))
}

// timeOrOmit converts a time of wazero's. The zero Time leaves a file's time as it is.
func timeOrOmit(nanoseconds int64) time.Time {
	if nanoseconds == sys.UTIME_OMIT {
		return time.Time{}
	}
	return time.Unix(0, nanoseconds)
}

// A wasiFile is an open file, as wazero's [sys.File].
type wasiFile struct {
	fs      *wasiFS
	file    *jailfs.File
	appends bool
	syncs   bool
}

func (f *wasiFile) Stat() (wazerosys.Stat_t, sys.Errno) { return f.fs.describe(f.file.Stat()) }

func (f *wasiFile) Dev() (uint64, sys.Errno) {
	stat, errno := f.Stat()
	return stat.Dev, errno
}

func (f *wasiFile) Ino() (wazerosys.Inode, sys.Errno) {
	stat, errno := f.Stat()
	return stat.Ino, errno
}

func (f *wasiFile) IsDir() (bool, sys.Errno) {
	stat, errno := f.Stat()
	return stat.Mode.IsDir(), errno
}

func (f *wasiFile) IsAppend() bool { return f.appends }

func (f *wasiFile) SetAppend(appends bool) sys.Errno {
	f.appends = appends
	f.file.SetAppend(appends)
	return 0
}

func (f *wasiFile) counted(n int, err error) (int, sys.Errno) { return n, f.fs.errno(err) }

// written converts the result of a write, and first syncs a file that was opened with O_SYNC.
func (f *wasiFile) written(n int, err error) (int, sys.Errno) {
	if err == nil && f.syncs {
		err = f.file.Sync()
	}
	return f.counted(n, err)
}

func (f *wasiFile) Read(p []byte) (int, sys.Errno)  { return f.counted(f.file.Read(p)) }
func (f *wasiFile) Write(p []byte) (int, sys.Errno) { return f.written(f.file.Write(p)) }

func (f *wasiFile) Pread(p []byte, offset int64) (int, sys.Errno) {
	return f.counted(f.file.ReadAt(p, offset))
}

func (f *wasiFile) Pwrite(p []byte, offset int64) (int, sys.Errno) {
	return f.written(f.file.WriteAt(p, offset))
}

// position keeps vet from taking Seek for a mistyped [io.Seeker].
type position = int64

func (f *wasiFile) Seek(offset position, whence int) (position, sys.Errno) {
	offset, err := f.file.Seek(offset, whence)
	return offset, f.fs.errno(err)
}

func (f *wasiFile) Readdir(n int) ([]sys.Dirent, sys.Errno) {
	entries, err := f.file.ReadDir(n)
	dirents := make([]sys.Dirent, len(entries))
	for i, entry := range entries {
		dirents[i] = sys.Dirent{Name: entry.Name(), Type: entry.Type()}
		if info, err := entry.Info(); err == nil {
			dirents[i].Ino = wazerosys.NewStat_t(info).Ino
		}
	}
	return dirents, f.fs.errno(err)
}

func (f *wasiFile) Truncate(size int64) sys.Errno { return f.fs.errno(f.file.Truncate(size)) }
func (f *wasiFile) Sync() sys.Errno               { return f.fs.errno(f.file.Sync()) }
func (f *wasiFile) Datasync() sys.Errno           { return f.Sync() }

func (f *wasiFile) Utimens(atime, mtime int64) sys.Errno {
	return f.fs.errno(f.file.Chtimes(timeOrOmit(atime), timeOrOmit(mtime)))
}

func (f *wasiFile) Close() sys.Errno {
	delete(f.fs.open, f)
	return f.fs.errno(f.file.Close())
}
