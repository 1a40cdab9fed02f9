package ssh

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"sync"

	"github.com/pkg/sftp"

	"github.com/sandbox/sandbox"
)

// SFTP reads and writes at any offset, and [sandbox.Files] streams whole files. So each open file has a temporary
// copy on the host, and a transfer is one action for the gate.

// maxCopy bounds a temporary copy, since a guest's file may have no end.
const maxCopy = 64 << 30

// A spool is a temporary file that goes when it is closed.
type spool struct{ *os.File }

func newSpool() (spool, error) {
	file, err := os.CreateTemp("", "sandbox-sftp-")
	if err == nil {
		os.Remove(file.Name()) // so that a crash leaves nothing, on the systems that allow it
	}
	return spool{file}, err
}

func (s spool) discard() {
	s.File.Close()
	os.Remove(s.Name())
}

// A download copies a guest's file only as far as the client has asked.
type download struct {
	// mu guards the rest. copied counts the bytes in spool, and err is what ended contents.
	mu       sync.Mutex
	contents io.ReadCloser
	spool    spool
	copied   int64
	err      error
}

// newDownload owns contents, even if it fails.
func newDownload(contents io.ReadCloser) (io.ReaderAt, error) {
	copied, err := newSpool()
	if err != nil {
		contents.Close()
		return nil, err
	}
	return &download{contents: contents, spool: copied}, nil
}

var errTooLarge = fmt.Errorf("%w: SFTP takes files of up to %d GiB", sandbox.ErrLimit, maxCopy>>30)

func (d *download) ReadAt(p []byte, offset int64) (int, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if offset > maxCopy {
		return 0, errTooLarge
	}
	if missing := offset + int64(len(p)) - d.copied; missing > 0 && d.err == nil {
		var added int64
		added, d.err = io.CopyN(io.NewOffsetWriter(d.spool, d.copied), d.contents, missing)
		d.copied += added
	}
	if d.err != nil && d.err != io.EOF { //nolint:errorlint // only a bare EOF is the end of the file
		return 0, d.err
	}
	return d.spool.ReadAt(p, offset)
}

func (d *download) Close() error {
	d.spool.discard()
	return d.contents.Close()
}

// An upload replaces a guest's file when it is closed. A transfer that is cut off leaves the old contents.
type upload struct {
	spool
	server *fileServer
	path   string
	// appendsAt is the size that the file had, if it was opened for appending.
	appendsAt int64

	// mu guards the rest. changes are made once the file has been written.
	mu       sync.Mutex
	changes  []func() error
	isCutOff bool
}

// openUpload creates a file that is new at once, so that the client learns early if it may not.
func (f *fileServer) openUpload(r *sftp.Request) (*upload, error) {
	flags := r.Pflags()
	_, err := f.files.Stat(f.ctx, r.Filepath)
	isNew := errors.Is(err, fs.ErrNotExist) && flags.Creat
	switch {
	case isNew:
		err = f.create(r)
	case err == nil && flags.Excl:
		err = fs.ErrExist
	}
	if err != nil {
		return nil, err
	}
	keepsContents := !isNew && !flags.Trunc
	u, err := f.newUpload(r.Filepath, keepsContents)
	if err == nil && flags.Append {
		u.appendsAt, err = u.size()
	}
	return u, err
}

func (f *fileServer) create(r *sftp.Request) error {
	if err := f.checkIsNew(r.Filepath); err != nil {
		return err
	}
	return f.files.WriteFile(f.ctx, r.Filepath, nil, creationMode(r))
}

// creationMode returns the mode that an open asks for, less the usual umask, or zero. Package sftp keeps the
// attributes' flags from a handler, but clients send the mode alone.
func creationMode(r *sftp.Request) fs.FileMode {
	if len(r.Attrs) != 4 {
		return 0
	}
	return fs.FileMode(binary.BigEndian.Uint32(r.Attrs)).Perm() &^ 0o022
}

// newUpload starts with the file's present contents, if keepsContents is set.
func (f *fileServer) newUpload(name string, keepsContents bool) (*upload, error) {
	copied, err := newSpool()
	if err != nil {
		return nil, err
	}
	u := &upload{spool: copied, server: f, path: name}
	if !keepsContents {
		return u, nil
	}
	if err := u.load(); err != nil {
		copied.discard()
		return nil, err
	}
	return u, nil
}

func (u *upload) load() error {
	contents, err := u.server.files.Open(u.server.ctx, u.path)
	if err != nil {
		return err
	}
	defer contents.Close()
	copied, err := io.Copy(u.spool, io.LimitReader(contents, maxCopy))
	if copied == maxCopy {
		return errTooLarge
	}
	return err
}

// truncate changes the size of a file that is not open.
func (f *fileServer) truncate(name string, size int64) error {
	u, err := f.newUpload(name, size > 0)
	if err != nil {
		return err
	}
	if err := u.Truncate(size); err != nil {
		u.discard()
		return err
	}
	return u.Close()
}

func (u *upload) size() (int64, error) { return u.Seek(0, io.SeekEnd) }

// WriteAt refuses to overwrite what a client meant to append to. Writes may come in any order, so only their offsets
// can place them.
func (u *upload) WriteAt(p []byte, offset int64) (int, error) {
	if offset < u.appendsAt {
		return 0, fmt.Errorf("%w: appending without the file's size as the offset", errors.ErrUnsupported)
	}
	return u.spool.WriteAt(p, offset)
}

func (u *upload) atEnd(change func() error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.changes = append(u.changes, change)
}

// TransferError implements [sftp.TransferError].
func (u *upload) TransferError(error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.isCutOff = true
}

func (u *upload) Close() error {
	defer u.discard()
	defer u.server.forgetUpload(u)
	u.mu.Lock()
	defer u.mu.Unlock()
	size, err := u.size()
	if u.isCutOff || err != nil {
		return err
	}
	if err := u.server.files.Write(u.server.ctx, u.path, io.NewSectionReader(u.spool, 0, size), 0); err != nil {
		return forClient(err)
	}
	for _, change := range u.changes {
		if err := change(); err != nil {
			return forClient(err)
		}
	}
	return nil
}
