package build

import (
	"archive/tar"
	"cmp"
	"context"
	"fmt"
	"io"
	"io/fs"
	"path"
	"strings"
	"time"

	"github.com/klauspost/compress/gzip"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/store/built"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// These names in a layer are markers: one removes a name of the lower layers, and the other all that they have in its
// directory.
const whiteoutPrefix, opaqueMarker = ".wh.", ".wh..wh..opq"

// maxLayerSize bounds a layer before compression, and maxNames its names, as an engine does a whole image.
const maxLayerSize, maxNames = 64 << 30, 512 << 20

// A layerWriter writes the archive of one layer.
type layerWriter struct {
	ctx     context.Context
	archive *tar.Writer
	buffer  []byte
	entries int
	// size counts the bytes of the files, and a share for each entry. It may not pass limit.
	size, limit int64
	names       int64
}

// writeLayer stores the layer that fill writes. The result has none if that is empty.
func (s *session) writeLayer(ctx context.Context, fill func(*layerWriter) error) (built.Step, error) {
	plain := digest.Canonical.Digester()
	w := &layerWriter{ctx: ctx, buffer: make([]byte, 256<<10), limit: maxLayerSize}
	layer, err := s.store.PutBlob(ocispec.MediaTypeImageLayerGzip, "", func(blob io.Writer) error {
		compressed, err := gzip.NewWriterLevel(blob, gzip.BestSpeed)
		if err != nil {
			return err
		}
		w.archive = tar.NewWriter(io.MultiWriter(compressed, plain.Hash()))
		if err := fill(w); err != nil {
			return err
		}
		if err := w.archive.Close(); err != nil {
			return err
		}
		return compressed.Close()
	})
	result := built.Step{Created: time.Now().UTC()}
	if w.entries > 0 {
		result.Layer, result.DiffID = layer, plain.Digest()
	}
	if err != nil {
		return result, err
	}
	return result, s.store.NoteUnpackedSize(layer.Digest, w.size)
}

// write adds e, which for a regular file has size bytes of contents.
func (w *layerWriter) write(e provider.Entry, size int64, contents io.Reader) error {
	if w.ctx.Err() != nil {
		return context.Cause(w.ctx)
	}
	dir, base := path.Split(e.Path)
	if err := w.countName(e); err != nil {
		return err
	}
	if strings.HasPrefix(base, whiteoutPrefix) {
		return unsupported("the name %.200q, which in a layer means that a file is removed", "/"+e.Path)
	}
	if e.Removed {
		return w.mark(dir + whiteoutPrefix + base)
	}
	header := headerOf(e)
	if header.Typeflag == tar.TypeReg {
		header.Size = size
	}
	const entryCost = 4096
	if header.Size > w.limit-w.size-entryCost {
		return fmt.Errorf("%w: the layer is larger than %d MiB", sandbox.ErrLimit, w.limit>>20)
	}
	w.size += header.Size + entryCost
	w.entries++
	if err := w.archive.WriteHeader(header); err != nil {
		return err
	}
	if e.Opaque {
		return w.mark(e.Path + "/" + opaqueMarker)
	}
	if header.Size == 0 {
		return nil
	}
	n, err := io.CopyBuffer(w.archive, io.LimitReader(contents, size), w.buffer)
	if err == nil && n < size {
		err = fmt.Errorf("%.200q has changed during the build", "/"+e.Path)
	}
	return err
}

// countName counts what an entry has beside its contents, some of which stays in memory until the layer is written.
func (w *layerWriter) countName(e provider.Entry) error {
	if err := cmp.Or(checkName(e.Path), checkName(e.Target), checkName(e.SameAs)); err != nil {
		return err
	}
	const entryCost = 256
	w.names += int64(entryCost + len(e.Path) + len(e.Target) + len(e.SameAs))
	for name, value := range e.Xattrs {
		w.names += int64(entryCost + len(name) + len(value))
	}
	if most := min(maxNames, w.limit/8); w.names > most {
		return fmt.Errorf("%w: the layer has more than %d KiB of names and attributes", sandbox.ErrLimit, most>>10)
	}
	return nil
}

// mark adds a marker.
func (w *layerWriter) mark(name string) error {
	w.entries++
	return w.archive.WriteHeader(&tar.Header{Typeflag: tar.TypeReg, Name: name})
}

const xattrRecord = "SCHILY.xattr."

// headerOf returns the header of an entry, without a size.
func headerOf(e provider.Entry) *tar.Header {
	h := &tar.Header{
		Name: e.Path, Mode: int64(e.Mode.Perm()), Uid: int(e.UID), Gid: int(e.GID), ModTime: e.ModTime, Format: tar.FormatPAX,
	}
	special := map[fs.FileMode]int64{fs.ModeSetuid: 0o4000, fs.ModeSetgid: 0o2000, fs.ModeSticky: 0o1000}
	for bit, inArchive := range special {
		if e.Mode&bit != 0 {
			h.Mode |= inArchive
		}
	}
	switch {
	case e.SameAs != "":
		h.Typeflag, h.Linkname = tar.TypeLink, e.SameAs
	case e.Mode.IsDir():
		h.Typeflag, h.Name = tar.TypeDir, e.Path+"/"
	case e.Mode.Type() == fs.ModeSymlink:
		h.Typeflag, h.Linkname = tar.TypeSymlink, e.Target
	case e.Mode.Type() == fs.ModeNamedPipe:
		h.Typeflag = tar.TypeFifo
	case e.Mode&fs.ModeCharDevice != 0:
		h.Typeflag, h.Devmajor, h.Devminor = tar.TypeChar, int64(e.Major), int64(e.Minor)
	case e.Mode&fs.ModeDevice != 0:
		h.Typeflag, h.Devmajor, h.Devminor = tar.TypeBlock, int64(e.Major), int64(e.Minor)
	default:
		h.Typeflag = tar.TypeReg
	}
	for name, value := range e.Xattrs {
		put(&h.PAXRecords, xattrRecord+name, string(value))
	}
	return h
}

// entryOf is the reverse of headerOf, for an archive that ADD unpacks.
func entryOf(h *tar.Header) provider.Entry {
	e := provider.Entry{
		Mode: h.FileInfo().Mode(), UID: uint32(h.Uid), GID: uint32(h.Gid), ModTime: h.ModTime,
		Major: uint32(h.Devmajor), Minor: uint32(h.Devminor),
	}
	if h.Typeflag == tar.TypeSymlink {
		e.Target = h.Linkname
	}
	for record, value := range h.PAXRecords {
		if name, ok := strings.CutPrefix(record, xattrRecord); ok && tree.KeepsXattr(name) {
			put(&e.Xattrs, name, []byte(value))
		}
	}
	return e
}
