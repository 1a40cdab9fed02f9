package gitrepo

import (
	"bufio"
	"cmp"
	"compress/zlib"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"strconv"
	"strings"

	"github.com/sandbox/sandbox/provider"
)

const (
	// MaxObject bounds one object, since each is held in memory.
	MaxObject = 128 << 20
	// maxUnpacked bounds the bytes that one Objects decompresses and builds from deltas, and so its time.
	maxUnpacked = 4 << 30
	// costOfObject counts towards maxUnpacked for each object, however small.
	costOfObject = 4 << 10
	maxPacks     = 1000
)

// A File is one of the files below a repository's "objects".
type File interface {
	io.ReaderAt
	io.Closer
}

// Objects reads a repository's loose and packed objects, which may be hostile. It must be closed.
type Objects struct {
	format Format
	open   func(name string) (File, error)
	packs  []pack
	// unpacked counts towards maxUnpacked.
	unpacked int64
	// readErr is the first failure to read a file. That says nothing about the objects, so it replaces any result.
	readErr error
}

// OpenObjects returns the objects in the files that open finds, by their paths below "objects". names lists at least
// the indexes of the packs.
func OpenObjects(format Format, names []string, open func(name string) (File, error)) (*Objects, error) {
	o := &Objects{format: format}
	o.open = func(name string) (File, error) {
		file, err := open(name)
		return watchedFile{file, o}, err
	}
	for _, name := range names {
		stem, isIndex := strings.CutSuffix(name, ".idx")
		if !isIndex {
			continue
		}
		if err := o.addPack(stem); err != nil && !errors.Is(err, fs.ErrNotExist) { // git may be removing the pack
			o.Close()
			return nil, err
		}
	}
	return o, nil
}

// A watchedFile sets [Objects.readErr].
type watchedFile struct {
	File
	objects *Objects
}

func (f watchedFile) ReadAt(p []byte, offset int64) (int, error) {
	n, err := f.File.ReadAt(p, offset)
	if f.objects.readErr == nil && !errors.Is(err, io.EOF) {
		f.objects.readErr = err
	}
	return n, err
}

func (o *Objects) addPack(stem string) error {
	if len(o.packs) == maxPacks {
		return fmt.Errorf("%w: a repository may have %d packs", provider.ErrLimit, maxPacks)
	}
	index, err := o.open(stem + ".idx")
	if err != nil {
		return err
	}
	data, err := o.open(stem + ".pack")
	if err != nil {
		index.Close()
		return err
	}
	o.packs = append(o.packs, pack{index, data})
	return nil
}

// Close closes the packs.
func (o *Objects) Close() {
	for _, p := range o.packs {
		p.index.Close()
		p.data.Close()
	}
}

// Has reports whether the repository has an object.
func (o *Objects) Has(id string) (bool, error) {
	file, err := o.open(looseName(id))
	if err == nil {
		return true, file.Close()
	}
	if errors.Is(err, fs.ErrNotExist) {
		_, _, err = o.findPacked(id)
	}
	if errors.Is(err, errMissing) {
		return false, o.readErr
	}
	return err == nil, err
}

func looseName(id string) string { return fmt.Sprintf("%x/%x", id[:1], id[1:]) }

// Read returns the contents of an object, which must be of that kind. An id holds the hash's bytes.
func (o *Objects) Read(ctx context.Context, kind, id string) ([]byte, error) {
	found, contents, err := o.read(ctx, id)
	err = cmp.Or(o.readErr, err)
	// An id is written out with its commit, so it must not be of the repository's choosing.
	if err == nil && (found != kind || o.format.objectID(kind, contents) != id) {
		err = errDamaged
	}
	if err != nil {
		return nil, fmt.Errorf("git's %s %.6x: %w", kind, id, err)
	}
	return contents, nil
}

var (
	errDamaged = errors.New("the object is damaged")
	errMissing = errors.New("the object is missing")
)

func (o *Objects) read(ctx context.Context, id string) (kind string, contents []byte, _ error) {
	if err := ctx.Err(); err != nil {
		return "", nil, err
	}
	file, err := o.open(looseName(id))
	if errors.Is(err, fs.ErrNotExist) {
		return o.readPacked(ctx, id)
	}
	if err != nil {
		return "", nil, err
	}
	defer file.Close()
	plain, err := zlib.NewReader(o.readerAt(file, 0))
	if err != nil {
		return "", nil, errDamaged
	}
	r := bufio.NewReader(plain)
	header, err := r.ReadSlice(0)
	kind, sizeText, _ := strings.Cut(strings.TrimSuffix(string(header), "\x00"), " ")
	size, sizeErr := strconv.ParseUint(sizeText, 10, 63)
	if err != nil || sizeErr != nil {
		return "", nil, errDamaged
	}
	contents, err = o.readExactly(r, size)
	return kind, contents, err
}

// readerAt reads file from an offset on. What it reads counts too, since compressed data can be long and yield nothing.
func (o *Objects) readerAt(file File, offset int64) *bufio.Reader {
	return bufio.NewReader(chargedReader{io.NewSectionReader(file, offset, math.MaxInt64-offset), o})
}

type chargedReader struct {
	io.Reader
	objects *Objects
}

func (r chargedReader) Read(p []byte) (int, error) {
	if err := r.objects.charge(uint64(len(p))); err != nil {
		return 0, err
	}
	return r.Reader.Read(p)
}

// charge counts size bytes against the limits, before they are allocated.
func (o *Objects) charge(size uint64) error {
	if size > MaxObject {
		return fmt.Errorf("%w: an object may have %d MiB", provider.ErrLimit, MaxObject>>20)
	}
	o.unpacked += int64(size)
	if o.unpacked > maxUnpacked {
		return fmt.Errorf("%w: the objects that are read may have %d MiB in all", provider.ErrLimit, maxUnpacked>>20)
	}
	return nil
}

func (o *Objects) readExactly(r io.Reader, size uint64) ([]byte, error) {
	if err := errors.Join(o.charge(size), o.charge(costOfObject)); err != nil {
		return nil, err
	}
	contents := make([]byte, size)
	if _, err := io.ReadFull(r, contents); errors.Is(err, provider.ErrLimit) {
		return nil, err
	} else if err != nil {
		return nil, errDamaged
	}
	return contents, nil
}
