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

// maxApparent bounds the files in the overlay, whose holes gVisor writes out as zeros.
const maxApparent = 256 << 30

// whiteoutCost is counted for each byte of a name that must be remembered, to bound those too.
const whiteoutCost = 4096

// splitLayers reads the archive of the overlay's upper layer.
func splitLayers(r io.Reader, layers map[int]provider.TreeWriter) error {
	const notice = "Serializing "
	buffered := bufio.NewReaderSize(&unfinished{r}, 64<<10)
	if start, _ := buffered.Peek(len(notice)); string(start) == notice { // runsc prints it on the same stream
		_, _ = buffered.ReadSlice('\n') // a failure shows at the next read
	}
	archive, copier, apparent := tar.NewReader(buffered), tree.Copier{FindHoles: true}, int64(0)
	whiteouts := map[string]bool{} // later ones are hard links to these, from any layer
	for {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		layer, name := locate(header.Name)
		if header.Size > maxApparent-apparent {
			return tree.At(name, fmt.Errorf("%w: on gVisor the files may come to %d GiB, holes included", provider.ErrLimit, maxApparent>>30))
		}
		if apparent += header.Size; header.Typeflag == tar.TypeChar && header.Devmajor|header.Devminor == 0 {
			whiteouts[header.Name], apparent = true, apparent+whiteoutCost*int64(len(header.Name))
		}
		w := layers[layer]
		if w == nil || layer == 0 && "/"+name == supervisor.TmpMarker {
			continue
		}
		e := entryOf(name, header)
		if whiteouts[header.Name] || header.Typeflag == tar.TypeLink && whiteouts[header.Linkname] {
			e = provider.Entry{Path: name, Removed: true}
		}
		if err = w.Entry(e); err == nil && header.Typeflag == tar.TypeReg {
			err = copier.Copy(w, archive)
		}
		if err != nil {
			return tree.At(name, err)
		}
	}
}

// unfinished keeps an archive that stops between two entries from passing for a whole one.
type unfinished struct{ io.Reader }

func (u *unfinished) Read(p []byte) (int, error) {
	n, err := u.Reader.Read(p)
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	return n, err
}

// locate gives a name's layer, or -1, and its path there.
func locate(name string) (layer int, _ string) {
	name = path.Clean(name)
	if !tree.Within(stub.Covered, "/"+name) {
		return 0, name
	}
	number, rest, _ := strings.Cut(strings.TrimPrefix("/"+name, stub.Covered+"/"), "/")
	if layer, err := strconv.Atoi(number); err == nil && layer > 0 {
		return layer, path.Clean(rest)
	}
	return -1, name
}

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
		switch value := []byte(text); {
		case !ok:
		case attribute == "trusted.overlay.opaque":
			e.Opaque = text == "y"
		case tree.KeepsXattr(attribute):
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
