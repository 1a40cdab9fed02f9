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

// fixedTime is the modification time of directories and of git's files, so that equal checkouts make equal trees.
var fixedTime = time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)

// An importer stores each file of a checkout twice: as a plain file, and as a loose object of git's.
type importer struct {
	tx      *catalog.Tx
	meter   *catalog.Meter
	format  gitrepo.Format
	opts    Options
	started time.Time
	size    int64

	// memoKind names the memo's note, and previous is the snapshot that has the old memo.
	memoKind, previous string
	old, current       memo
	// hasRead says that some file was read, so that the memo must be saved even if the snapshot is the same.
	hasRead bool
	// written has the ids of the loose objects that this capture has compressed.
	written map[string]bool

	// plain receives the plain files. packer compresses the loose objects into packed.
	plain, packed *merkle.FileWriter
	packer        *zlib.Writer
	buf           []byte
}

// newImporter returns an importer with the memo of the last capture of the checkout that key names, if there is one.
func newImporter(t *catalog.Tx, key string, format gitrepo.Format, opts Options) *importer {
	in := &importer{
		tx: t, meter: t.Meter("save", "workspace", catalog.Unknown), format: format, opts: opts, started: time.Now(),
		memoKind: fmt.Sprintf("memo-%d-%v-%s", memoVersion, format, key), plain: t.NewFileWriter(),
		packed: t.NewFileWriter(), buf: make([]byte, sniffSize), written: map[string]bool{},
	}
	in.packer, _ = zlib.NewWriterLevel(in.packed, zlib.BestSpeed) // the level is valid
	in.loadMemo()
	return in
}

// node returns a node that belongs to the guest's user.
func (in *importer) node(name string, mode fs.FileMode, at time.Time) merkle.Node {
	return merkle.Node{
		Name: name, Mode: mode, UID: uint32(in.opts.UID), GID: uint32(in.opts.GID), Seconds: at.Unix(),
		Nanoseconds: int32(at.Nanosecond()),
	}
}

// directory sorts children, and stores them as a directory.
func (in *importer) directory(name string, children []merkle.Node) (merkle.Node, error) {
	slices.SortFunc(children, func(a, b merkle.Node) int { return strings.Compare(a.Name, b.Name) })
	return in.tx.WithChildren(in.node(name, fs.ModeDir|0o755, fixedTime), children)
}

// cached returns what the last capture stored of a file, and whether the file is unchanged since.
func (in *importer) cached(path string, info fs.FileInfo) (storedFile, bool) {
	known := in.old.Files[path]
	return known, known.Stamp.Changed != 0 && known.Stamp == hostfs.StampOf(info)
}

// addToMemo records a file for the next capture. A file that changed too recently for its stamp to be trusted
// is marked to be read again.
func (in *importer) addToMemo(path string, file storedFile) {
	if !file.Stamp.SettledBy(in.started) {
		file.Stamp.Changed = 0
	}
	in.current.Files[path] = file
}

// count adds a file's size to the total. It refuses a file that would not fit, before the file is read.
func (in *importer) count(size int64) error {
	if size > in.tx.Limits.Bytes-in.size {
		return fmt.Errorf("%w: a snapshot may hold %d MiB", ErrLimit, in.tx.Limits.Bytes>>20)
	}
	in.size += size
	return nil
}

var errChanging = errors.New("the file keeps changing while it is read")

// file stores a regular file, unless it is sensitive and not kept.
func (in *importer) file(
	ctx context.Context, dir *os.Root, name, path string, info fs.FileInfo, kept bool,
) (storedFile, error) {
	if err := in.count(info.Size()); err != nil {
		return storedFile{}, err
	}
	file, known := in.cached(path, info)
	switch {
	case known && file.Sensitive != "" && !kept:
		file.ID, file.Extents = nil, ""
	case known && file.ID != nil:
		in.current.Loose[string(file.ID)] = in.old.Loose[string(file.ID)]
	default:
		err := errChanging
		for tries := 0; tries < 3 && errors.Is(err, errChanging); tries++ {
			file, err = in.read(ctx, dir, name, kept)
		}
		in.hasRead = true
		if err != nil {
			return file, err
		}
	}
	in.addToMemo(path, file)
	return file, nil
}

// read makes one attempt to store a file. It returns errChanging if the file was replaced or shrank meanwhile.
func (in *importer) read(ctx context.Context, dir *os.Root, name string, kept bool) (stored storedFile, _ error) {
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
		return stored, changingIfEOF(err)
	}
	stored.Sensitive = sniff(name, start)
	if stored.Sensitive != "" && !kept {
		return stored, nil
	}
	// Every step below runs even after a failure, so that the writers are ready for the next attempt.
	hash := in.format.New()
	in.packer.Reset(in.packed)
	object := io.MultiWriter(hash, in.packer)
	_, headerErr := object.Write(gitrepo.Header("blob", info.Size()))
	both := io.MultiWriter(object, in.plain)
	_, startErr := both.Write(start)
	restErr := in.copy(ctx, both, file, info.Size()-int64(len(start)))
	closeErr := in.packer.Close()
	loose, looseErr := in.packed.End()
	extents, err := in.plain.End()
	if err := errors.Join(headerErr, startErr, restErr, closeErr, looseErr, err); err != nil {
		return stored, err
	}
	in.meter.Add(len(start))
	stored.Extents = pack(extents)
	stored.ID = hash.Sum(nil)
	in.addLoose(stored.ID, loose)
	return stored, nil
}

// copy copies exactly size bytes, and reports the progress.
func (in *importer) copy(ctx context.Context, w io.Writer, r io.Reader, size int64) error {
	for size > 0 {
		part := in.buf[:min(size, sniffSize)]
		if _, err := io.ReadFull(r, part); err != nil {
			return changingIfEOF(err)
		}
		if _, err := w.Write(part); err != nil || ctx.Err() != nil {
			return errors.Join(err, ctx.Err())
		}
		in.meter.Add(len(part))
		size -= int64(len(part))
	}
	return nil
}

// changingIfEOF turns an early end of a file into errChanging.
func changingIfEOF(err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return errChanging
	}
	return err
}

func (in *importer) addLoose(id []byte, extents []merkle.Extent) {
	in.current.Loose[string(id)] = pack(extents)
	in.written[string(id)] = true
}

// putObject is a [gitrepo.Putter].
func (in *importer) putObject(kind string, contents []byte) ([]byte, error) {
	object := append(gitrepo.Header(kind, int64(len(contents))), contents...)
	hash := in.format.New()
	hash.Write(object)
	id := hash.Sum(nil)
	if known, ok := in.old.Loose[string(id)]; ok {
		in.current.Loose[string(id)] = known
		return id, nil
	}
	in.packer.Reset(in.packed)
	_, writeErr := in.packer.Write(object)
	closeErr := in.packer.Close()
	extents, endErr := in.packed.End()
	in.addLoose(id, extents)
	return id, errors.Join(writeErr, closeErr, endErr)
}
