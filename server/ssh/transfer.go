package ssh

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"sync"

	"github.com/pkg/sftp"

	"github.com/sandbox/sandbox"
)

// SFTP reads and writes at any offset, and [sandbox.Files] streams whole files. So each open file has a temporary
// copy on the host, and a transfer is one action for the gate.

const (
	// maxCopy bounds a temporary copy that the client asks for, since a guest's file may have no end.
	maxCopy = 64 << 30
	// maxLoad bounds one that it does not ask for: that of a file which it opens to both read and write.
	maxLoad = 256 << 20
)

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
	s.Close()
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
	// The guest's file has the first inGuest bytes, apart from the spans that are written. The spool has holes there.
	inGuest int64
	written []span
}

// A span is a range of a file's bytes.
type span struct{ start, end int64 }

// openUpload creates a file that is new at once, so that the client learns early if it may not.
func (f *fileServer) openUpload(r *sftp.Request) (*upload, error) {
	flags := r.Pflags()
	info, err := f.files.Stat(f.ctx, r.Filepath)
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
	if flags.Trunc {
		info.Size = 0
	}
	u, err := f.newUpload(r.Filepath, info.Size)
	if err != nil {
		return nil, err
	}
	if flags.Append {
		u.appendsAt = info.Size
	}
	if flags.Read && info.Size > 0 {
		if err := u.load(); err != nil {
			u.discard()
			return nil, err
		}
	}
	return u, nil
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

// newUpload starts with so many bytes of the file's present contents, and leaves those in the guest. scp opens a file
// that it is going to replace in that way.
func (f *fileServer) newUpload(name string, size int64) (*upload, error) {
	if size > maxCopy {
		return nil, errTooLarge
	}
	copied, err := newSpool()
	if err != nil {
		return nil, err
	}
	if err := copied.Truncate(size); err != nil {
		copied.discard()
		return nil, err
	}
	return &upload{spool: copied, server: f, path: name, inGuest: size}, nil
}

// load fills the spool, for the client to read.
func (u *upload) load() error {
	u.inGuest = 0
	contents, err := u.server.files.Open(u.server.ctx, u.path)
	if err != nil {
		return err
	}
	defer contents.Close()
	copied, err := io.Copy(u.spool, io.LimitReader(contents, maxLoad+1))
	if copied > maxLoad {
		return fmt.Errorf("%w: SFTP opens files of up to %d MiB for both reading and writing",
			sandbox.ErrLimit, maxLoad>>20)
	}
	return err
}

// truncate changes the size of a file that is not open.
func (f *fileServer) truncate(name string, size int64) error {
	info, err := f.files.Stat(f.ctx, name)
	if err != nil || info.Size == size {
		return err
	}
	u, err := f.newUpload(name, min(info.Size, size))
	if err != nil {
		return err
	}
	if err := u.Truncate(size); err != nil {
		u.discard()
		return err
	}
	return u.Close()
}

func (u *upload) Truncate(size int64) error {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.inGuest = min(u.inGuest, size)
	return u.spool.Truncate(size)
}

func (u *upload) size() (int64, error) { return u.Seek(0, io.SeekEnd) }

// WriteAt refuses to overwrite what a client meant to append to. Writes may come in any order, so only their offsets
// can place them.
func (u *upload) WriteAt(p []byte, offset int64) (int, error) {
	if offset < u.appendsAt {
		return 0, fmt.Errorf("%w: appending without the file's size as the offset", errors.ErrUnsupported)
	}
	n, err := u.spool.WriteAt(p, offset)
	u.mu.Lock()
	defer u.mu.Unlock()
	if offset < u.inGuest {
		u.written = append(u.written, span{offset, offset + int64(n)})
	}
	return n, err
}

// gapsLocked returns, in order, the spans that only the guest's file has.
func (u *upload) gapsLocked() (gaps []span) {
	slices.SortFunc(u.written, func(a, b span) int { return cmp.Compare(a.start, b.start) })
	at := int64(0)
	for _, s := range append(u.written, span{u.inGuest, u.inGuest}) {
		if end := min(s.start, u.inGuest); end > at {
			gaps = append(gaps, span{at, end})
		}
		at = max(at, s.end)
	}
	return gaps
}

// writeTo writes the size bytes of the new file: the gaps from the guest's file, and the rest from the spool.
func (u *upload) writeTo(w io.Writer, size int64, gaps []span) error {
	at := int64(0)
	if len(gaps) > 0 {
		old, err := u.server.files.Open(u.server.ctx, u.path)
		if err != nil {
			return err
		}
		defer old.Close()
		for _, gap := range gaps {
			_, spoolErr := io.Copy(w, io.NewSectionReader(u.spool, at, gap.start-at))
			_, skipErr := io.CopyN(io.Discard, old, gap.start-at)
			_, oldErr := io.CopyN(w, old, gap.end-gap.start)
			if err := cmp.Or(spoolErr, skipErr, oldErr); err != nil {
				return fmt.Errorf("keep the rest of the file: %v", err) //nolint:errorlint // an EOF must not pass for the end
			}
			at = gap.end
		}
	}
	_, err := io.Copy(w, io.NewSectionReader(u.spool, at, size-at))
	return err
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
	contents, merged := io.Pipe()
	defer contents.Close()
	gaps := u.gapsLocked()
	go func() { merged.CloseWithError(u.writeTo(merged, size, gaps)) }()
	if err := u.server.files.Write(u.server.ctx, u.path, contents, 0); err != nil {
		return forClient(err)
	}
	for _, change := range u.changes {
		if err := change(); err != nil {
			return forClient(err)
		}
	}
	return nil
}
