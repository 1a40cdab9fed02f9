package workspace

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/klauspost/compress/zlib"

	"github.com/sandbox/sandbox/internal/git/gitrepo"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// fixedTime is that of directories and of git's files, so that equal checkouts make equal trees.
var fixedTime = time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)

// A memo is what one capture has read, for the next. All its extents are in that
// capture's snapshot, so they last as long as the memo does.
type memo struct {
	Version int                   `cbor:"version"`
	Files   map[string]storedFile `cbor:"files"`
	// Loose holds the file of each of git's objects, by its id.
	Loose map[string][]merkle.Extent `cbor:"loose"`
}

type storedFile struct {
	_     struct{} `cbor:",toarray"`
	Stamp hostfs.Stamp
	// Sensitive is what the contents look like. If they were left out for it, there is no ID.
	Sensitive Reason
	ID        []byte
	Extents   []merkle.Extent
}

// An intake stores files, each as it is and as an object of git's.
type intake struct {
	tx      *catalog.Tx
	meter   *catalog.Meter
	format  gitrepo.Format
	opts    Options
	started time.Time
	size    int64

	memoKind, previous string
	old, current       memo
	hasRead            bool

	plain, packed *merkle.FileWriter
	packer        *zlib.Writer
	buf           []byte
}

func newIntake(t *catalog.Tx, key string, format gitrepo.Format, opts Options) *intake {
	in := &intake{
		tx: t, meter: t.Meter("save", "workspace", catalog.Unknown), format: format, opts: opts, started: time.Now(),
		memoKind: fmt.Sprintf("memo-%d-%v-%s", memoVersion, format, key), plain: t.NewFileWriter(), packed: t.NewFileWriter(), buf: make([]byte, sniffSize),
	}
	in.packer, _ = zlib.NewWriterLevel(in.packed, zlib.BestSpeed) // the level is valid
	ids, _ := t.Noted(in.memoKind)                                // without a memo, all is read
	for _, id := range ids {
		var found memo
		if readNote(t, id, in.memoKind, memoVersion, &found) == nil {
			in.previous, in.old = id, found
			break
		}
	}
	in.current = memo{memoVersion, make(map[string]storedFile, len(in.old.Files)), make(map[string][]merkle.Extent, len(in.old.Loose))}
	return in
}

// remember moves the memo to the new snapshot.
func (in *intake) remember(id string) error {
	if id == in.previous && !in.hasRead {
		return nil
	}
	if err := writeNote(in.tx, id, in.memoKind, in.current); err != nil {
		return err
	}
	ids, err := in.tx.Noted(in.memoKind)
	for _, other := range ids {
		if other != id {
			err = errors.Join(err, in.tx.DropNote(other, in.memoKind))
		}
	}
	return err
}

func (in *intake) node(name string, mode fs.FileMode, at time.Time) merkle.Node {
	return merkle.Node{Name: name, Mode: mode, UID: uint32(in.opts.UID), GID: uint32(in.opts.GID), Seconds: at.Unix(), Nanoseconds: int32(at.Nanosecond())}
}

func (in *intake) directory(name string, children []merkle.Node) (merkle.Node, error) {
	slices.SortFunc(children, func(a, b merkle.Node) int { return strings.Compare(a.Name, b.Name) })
	return in.tx.WithChildren(in.node(name, fs.ModeDir|0o755, fixedTime), children)
}

// recall returns what the last capture stored of a file that has not changed since.
func (in *intake) recall(path string, info fs.FileInfo) (storedFile, bool) {
	known := in.old.Files[path]
	return known, known.Stamp.Changed != 0 && known.Stamp == hostfs.StampOf(info)
}

func (in *intake) note(path string, file storedFile) {
	if !file.Stamp.SettledBy(in.started) {
		file.Stamp.Changed = 0
	}
	in.current.Files[path] = file
}

// count refuses a file that would not fit, before it is read.
func (in *intake) count(size int64) error {
	if size > in.tx.Limits.Bytes-in.size {
		return fmt.Errorf("%w: a snapshot may hold %d MiB", ErrLimit, in.tx.Limits.Bytes>>20)
	}
	in.size += size
	return nil
}

var errChanging = errors.New("it keeps changing while it is read")

// file stores a regular file, unless it is sensitive and not kept.
func (in *intake) file(ctx context.Context, dir *os.Root, name, path string, info fs.FileInfo, kept bool) (storedFile, error) {
	if err := in.count(info.Size()); err != nil {
		return storedFile{}, err
	}
	file, known := in.recall(path, info)
	switch {
	case known && file.Sensitive != "" && !kept:
		file.ID, file.Extents = nil, nil
	case known && file.ID != nil:
		in.current.Loose[string(file.ID)] = in.old.Loose[string(file.ID)]
	default:
		err := errChanging
		for tries := 0; tries < 3 && errors.Is(err, errChanging); tries++ {
			file, err = in.read(ctx, dir, name, kept)
		}
		if in.hasRead = true; err != nil {
			return file, err
		}
	}
	in.note(path, file)
	return file, nil
}

func (in *intake) read(ctx context.Context, dir *os.Root, name string, kept bool) (stored storedFile, _ error) {
	file, err := dir.OpenFile(name, os.O_RDONLY|fileops.NonBlock, 0)
	if err != nil {
		return stored, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return stored, err
	}
	if entry, err := dir.Lstat(name); err != nil || !entry.Mode().IsRegular() || !os.SameFile(entry, info) {
		return stored, errChanging
	}
	stored.Stamp = hostfs.StampOf(info)
	start := in.buf[:min(info.Size(), sniffSize)]
	if _, err := io.ReadFull(file, start); err != nil {
		return stored, cutShort(err)
	}
	if stored.Sensitive = sniff(name, start); stored.Sensitive != "" && !kept {
		return stored, nil
	}
	hash := in.format.New()
	in.packer.Reset(in.packed)
	object := io.MultiWriter(hash, in.packer)
	_, headerErr := object.Write(gitrepo.Header("blob", info.Size()))
	both := io.MultiWriter(object, in.plain)
	_, startErr := both.Write(start)
	restErr := in.copy(ctx, both, file, info.Size()-int64(len(start)))
	closeErr := in.packer.Close()
	loose, looseErr := in.packed.End()
	stored.Extents, err = in.plain.End()
	if err := errors.Join(headerErr, startErr, restErr, closeErr, looseErr, err); err != nil {
		return stored, err
	}
	in.meter.Add(len(start))
	stored.ID = hash.Sum(nil)
	in.addLoose(stored.ID, loose)
	return stored, nil
}

func (in *intake) copy(ctx context.Context, w io.Writer, r io.Reader, size int64) error {
	for size > 0 {
		part := in.buf[:min(size, sniffSize)]
		if _, err := io.ReadFull(r, part); err != nil {
			return cutShort(err)
		}
		if _, err := w.Write(part); err != nil || ctx.Err() != nil {
			return errors.Join(err, ctx.Err())
		}
		in.meter.Add(len(part))
		size -= int64(len(part))
	}
	return nil
}

func cutShort(err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return errChanging
	}
	return err
}

func (in *intake) addLoose(id []byte, extents []merkle.Extent) {
	in.current.Loose[string(id)] = extents
}

// putObject is a [gitrepo.Putter].
func (in *intake) putObject(kind string, contents []byte) ([]byte, error) {
	object, hash := append(gitrepo.Header(kind, int64(len(contents))), contents...), in.format.New()
	hash.Write(object)
	id := hash.Sum(nil)
	if known, ok := in.old.Loose[string(id)]; ok {
		in.addLoose(id, known)
		return id, nil
	}
	in.packer.Reset(in.packed)
	_, err := in.packer.Write(object)
	err = errors.Join(err, in.packer.Close())
	extents, endErr := in.packed.End()
	in.addLoose(id, extents)
	return id, errors.Join(err, endErr)
}
