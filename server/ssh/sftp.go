package ssh

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"path"
	"sync"
	"time"

	"github.com/pkg/sftp"

	"github.com/sandbox/sandbox"
)

// serveSFTP serves the guest's files on a channel, until the client has finished.
func serveSFTP(ctx context.Context, guest sandbox.Guest, user string, channel io.ReadWriter) error {
	f := &fileServer{ctx: ctx, files: guest.Files().As(user), uploads: map[string]*upload{}}
	handlers := sftp.Handlers{FileGet: f, FilePut: f, FileCmd: f, FileList: f}
	err := sftp.NewRequestServer(leftOpen{channel}, handlers, sftp.WithStartDirectory(guest.Info().Dir)).Serve()
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// leftOpen keeps a channel open for the exit status.
type leftOpen struct{ io.ReadWriter }

func (leftOpen) Close() error { return nil }

// A fileServer has all the handlers of [sftp.Handlers].
type fileServer struct {
	ctx   context.Context
	files sandbox.Files

	// mu guards uploads, which has the files that are open for writing, by path.
	mu      sync.Mutex
	uploads map[string]*upload
}

// forClient returns err in a form from which package sftp takes the right status.
func forClient(err error) error {
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return sftp.ErrSSHFxNoSuchFile
	case errors.Is(err, fs.ErrPermission), errors.Is(err, sandbox.ErrRefused):
		return sftp.ErrSSHFxPermissionDenied
	case errors.Is(err, errors.ErrUnsupported):
		return sftp.ErrSSHFxOpUnsupported
	}
	return err
}

func (f *fileServer) Fileread(r *sftp.Request) (io.ReaderAt, error) {
	contents, err := f.files.Open(f.ctx, r.Filepath)
	if err != nil {
		return nil, forClient(err)
	}
	return newDownload(contents)
}

func (f *fileServer) Filewrite(r *sftp.Request) (io.WriterAt, error) { return f.OpenFile(r) }

func (f *fileServer) OpenFile(r *sftp.Request) (sftp.WriterAtReaderAt, error) {
	u, err := f.openUpload(r)
	if err != nil {
		return nil, forClient(err)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.uploads[r.Filepath] = u
	return u, nil
}

// uploadAt returns the open upload to a path, or nil.
func (f *fileServer) uploadAt(name string) *upload {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.uploads[name]
}

func (f *fileServer) forgetUpload(u *upload) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.uploads[u.path] == u {
		delete(f.uploads, u.path)
	}
}

func (f *fileServer) Filecmd(r *sftp.Request) error { return forClient(f.change(r)) }

func (f *fileServer) change(r *sftp.Request) error {
	switch r.Method {
	case "Setstat":
		return f.setAttributes(r)
	case "Rename":
		if _, err := f.files.Lstat(f.ctx, r.Target); err == nil { // only PosixRename replaces a file
			return fs.ErrExist
		}
		return f.files.Rename(f.ctx, r.Filepath, r.Target)
	case "Rmdir", "Remove":
		return f.files.Remove(f.ctx, r.Filepath)
	case "Mkdir":
		if err := f.checkIsNew(r.Filepath); err != nil {
			return err
		}
		return f.files.Mkdir(f.ctx, r.Filepath, 0)
	case "Link":
		return f.files.Link(f.ctx, r.Filepath, r.Target)
	case "Symlink":
		return f.files.Symlink(f.ctx, r.Filepath, r.Target)
	}
	return errors.ErrUnsupported
}

// checkIsNew fails unless a name is free, in a directory that exists. [sandbox.Files] would make the directory.
func (f *fileServer) checkIsNew(name string) error {
	if _, err := f.files.Lstat(f.ctx, name); !errors.Is(err, fs.ErrNotExist) {
		return cmp.Or(err, fs.ErrExist)
	}
	_, err := f.files.Stat(f.ctx, path.Dir(name))
	return err
}

func (f *fileServer) PosixRename(r *sftp.Request) error {
	return forClient(f.files.Rename(f.ctx, r.Filepath, r.Target))
}

// setAttributes changes a file's size, owner, mode and time. For a file that is being uploaded, that waits for the end.
func (f *fileServer) setAttributes(r *sftp.Request) error {
	given, values := r.AttrFlags(), r.Attributes()
	if values == nil {
		return sftp.ErrSSHFxBadMessage
	}
	apply := func() error { return f.applyAttributes(r.Filepath, given, values) }
	if u := f.uploadAt(r.Filepath); u != nil {
		u.atEnd(apply)
		if given.Size {
			return u.Truncate(int64(values.Size))
		}
		return nil
	}
	if given.Size {
		if err := f.truncate(r.Filepath, int64(values.Size)); err != nil {
			return err
		}
	}
	return apply()
}

func (f *fileServer) applyAttributes(name string, given sftp.FileAttrFlags, values *sftp.FileStat) error {
	if given.UidGid {
		if err := f.files.Chown(f.ctx, name, int(values.UID), int(values.GID)); err != nil {
			return err
		}
	}
	if given.Permissions {
		if err := f.files.Chmod(f.ctx, name, values.FileMode()&^fs.ModeType); err != nil {
			return err
		}
	}
	if given.Acmodtime {
		return f.files.SetModTime(f.ctx, name, values.ModTime())
	}
	return nil
}

func (f *fileServer) Filelist(r *sftp.Request) (sftp.ListerAt, error) {
	if r.Method == "List" {
		list, err := f.files.List(f.ctx, r.Filepath)
		return listing(list), forClient(err)
	}
	info, err := f.files.Stat(f.ctx, r.Filepath)
	if u := f.uploadAt(r.Filepath); u != nil && err == nil {
		info.Size, err = u.size()
	}
	return listing{info}, forClient(err)
}

func (f *fileServer) Lstat(r *sftp.Request) (sftp.ListerAt, error) {
	info, err := f.files.Lstat(f.ctx, r.Filepath)
	return listing{info}, forClient(err)
}

func (f *fileServer) Readlink(name string) (string, error) {
	info, err := f.files.Lstat(f.ctx, name)
	if err == nil && info.Mode.Type() != fs.ModeSymlink {
		err = fs.ErrInvalid
	}
	return info.LinkTarget, forClient(err)
}

// A listing is an [sftp.ListerAt].
type listing []sandbox.FileInfo

func (l listing) ListAt(into []fs.FileInfo, offset int64) (int, error) {
	rest := l[min(offset, int64(len(l))):]
	if len(rest) == 0 {
		return 0, io.EOF
	}
	count := min(len(into), len(rest))
	for i := range count {
		into[i] = fileInfo{rest[i]}
	}
	return count, nil
}

// A fileInfo is an [sftp.FileInfoUidGid].
type fileInfo struct{ info sandbox.FileInfo }

func (f fileInfo) Name() string       { return f.info.Name }
func (f fileInfo) Size() int64        { return f.info.Size }
func (f fileInfo) Mode() fs.FileMode  { return f.info.Mode }
func (f fileInfo) ModTime() time.Time { return f.info.ModTime }
func (f fileInfo) IsDir() bool        { return f.info.Mode.IsDir() }
func (fileInfo) Sys() any             { return nil }
func (f fileInfo) Uid() uint32        { return uint32(f.info.UID) } //nolint:revive // package sftp has this name
func (f fileInfo) Gid() uint32        { return uint32(f.info.GID) }
