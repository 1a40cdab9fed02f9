package gvisor

import (
	"archive/tar"
	"bufio"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"path"
	"strconv"
	"strings"

	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/proto/stub"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// maxApparentSize bounds the sum of the files' sizes in gVisor's overlay. Holes count, since gVisor writes them out as
// zeros.
const maxApparentSize = 256 << 30

// whiteoutCost is added to that sum for each byte of a whiteout's name, which splitLayers must remember. That bounds
// the memory for those names too.
const whiteoutCost = 4096

// splitLayers reads the tar archive that runsc makes of its own overlay, and writes each entry to the layer that it
// belongs to. Entries of other layers are skipped.
func splitLayers(r io.Reader, layers map[int]provider.TreeWriter) error {
	const notice = "Serializing "
	buffered := bufio.NewReaderSize(&noEOFReader{r}, 64<<10)
	if start, _ := buffered.Peek(len(notice)); string(start) == notice { // runsc prints this notice on the same stream
		_, _ = buffered.ReadSlice('\n') // a failure shows at the next read
	}
	archive := tar.NewReader(buffered)
	copier := tree.Copier{FindHoles: true}
	var apparentSize int64
	whiteouts := map[string]bool{} // later whiteouts, in any layer, are hard links to these
	for {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		layer, name := locate(header.Name)
		if header.Size > maxApparentSize-apparentSize {
			return tree.At(name, fmt.Errorf("%w: on gVisor the files may come to %d GiB, holes included",
				provider.ErrLimit, maxApparentSize>>30))
		}
		apparentSize += header.Size
		if header.Typeflag == tar.TypeChar && header.Devmajor|header.Devminor == 0 {
			whiteouts[header.Name] = true
			apparentSize += whiteoutCost * int64(len(header.Name))
		}
		w := layers[layer]
		if w == nil || layer == 0 && "/"+name == supervisor.TmpMarker {
			continue
		}
		e := entryOf(name, header)
		if whiteouts[header.Name] || header.Typeflag == tar.TypeLink && whiteouts[header.Linkname] {
			e = provider.Entry{Path: name, Removed: true}
		}
		if err := w.Entry(e); err != nil {
			return tree.At(name, err)
		}
		if header.Typeflag != tar.TypeReg {
			continue
		}
		if err := copier.Copy(w, archive); err != nil {
			return tree.At(name, err)
		}
	}
}

// A noEOFReader reports the end of its input as [io.ErrUnexpectedEOF], so that an archive which stops between two
// entries cannot pass for a whole one.
type noEOFReader struct{ io.Reader }

func (u *noEOFReader) Read(p []byte) (int, error) {
	n, err := u.Reader.Read(p)
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	return n, err
}

// locate returns the layer that a name in the archive belongs to, and its path in that layer. The layer is -1 for a
// name that is in none.
func locate(name string) (layer int, _ string) {
	name = path.Clean(name)
	if !tree.Within(stub.HiddenDir, "/"+name) {
		return 0, name
	}
	number, rest, _ := strings.Cut(strings.TrimPrefix("/"+name, stub.HiddenDir+"/"), "/")
	if layer, err := strconv.Atoi(number); err == nil && layer > 0 {
		return layer, path.Clean(rest)
	}
	return -1, name
}

// entryOf converts a tar header to the entry at the path name.
func entryOf(name string, h *tar.Header) provider.Entry {
	e := provider.Entry{
		Path: name, Mode: h.FileInfo().Mode(), UID: uint32(h.Uid), GID: uint32(h.Gid), ModTime: h.ModTime,
		Major: uint32(h.Devmajor), Minor: uint32(h.Devminor),
	}
	switch h.Typeflag {
	case tar.TypeSymlink:
		e.Target = h.Linkname
	case tar.TypeLink:
		_, e.SameAs = locate(h.Linkname)
	}
	for record, text := range h.PAXRecords {
		attribute, ok := strings.CutPrefix(record, "SCHILY.xattr.")
		switch {
		case !ok:
		case attribute == "trusted.overlay.opaque":
			e.Opaque = text == "y"
		case tree.KeepsXattr(attribute):
			value := []byte(text)
			if strings.HasPrefix(attribute, "system.posix_acl_") {
				value, _ = base64.RawStdEncoding.DecodeString(text) // a host refuses what is not an ACL
			}
			if e.Xattrs == nil {
				e.Xattrs = map[string][]byte{}
			}
			e.Xattrs[attribute] = value
		}
	}
	return e
}
