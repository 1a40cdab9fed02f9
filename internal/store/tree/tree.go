// Package tree copies directory trees, with all their metadata, between a filesystem, a byte stream and a
// [provider.TreeWriter]. A [Walker] reads a filesystem and [Extract] writes one. [Encode] and [Decode] do the same for
// a stream.
//
// A layer is a tree of changes in overlayfs's form. In a layer, a whiteout is a device that says that a name is
// removed, and an opaque directory hides the contents that lower layers have at its path. A mark is an extended
// attribute that has a meaning to overlayfs, or as an owner mark.
package tree

import (
	"bytes"
	"fmt"
	"io"
	"strings"

	"github.com/sandbox/sandbox/provider"
)

const (
	// MaxDepth bounds how deep directories nest, since each level costs a descriptor.
	MaxDepth = 256
	// MaxName bounds one element of a path.
	MaxName = 255

	blockSize  = 4096
	bufferSize = 256 << 10

	// OpaqueMark is the attribute of an opaque directory in layers on the host. An overlay that is mounted without root
	// reads it.
	OpaqueMark = "user.overlay.opaque"
)

// ErrTooDeep reports a tree that exceeds [MaxDepth].
var ErrTooDeep = fmt.Errorf("%w: directories nest more than %d deep", provider.ErrLimit, MaxDepth)

// ValidName reports whether name can be one element of a path.
func ValidName(name string) bool {
	return name != "" && name != "." && name != ".." && len(name) <= MaxName && !strings.ContainsAny(name, "/\x00")
}

// KeepsXattr reports whether a tree keeps the extended attribute name. It is false for the attributes that overlayfs or
// a host's security modules would obey, which a guest must not set.
func KeepsXattr(name string) bool {
	return name == "security.capability" || name == "system.posix_acl_access" || name == "system.posix_acl_default" ||
		strings.HasPrefix(name, "user.") && !strings.HasPrefix(name, "user.overlay.")
}

// Join is like [path.Join] for a clean path and one name, but quicker.
func Join(dir, name string) string {
	if dir == "." {
		return name
	}
	return dir + "/" + name
}

// Within reports whether name is dir or lies under it. Both must be clean, slash-separated paths.
func Within(dir, name string) bool {
	return name == dir || strings.HasPrefix(name, strings.TrimSuffix(dir, "/")+"/")
}

// A Copier writes the contents of files to a [provider.TreeWriter], and reuses one buffer for all of them.
type Copier struct {
	// FindHoles writes blocks of zeros as holes, for a source that cannot say where its holes are.
	FindHoles bool
	buf       []byte
}

// Copy writes all of r to w.
func (c *Copier) Copy(w provider.TreeWriter, r io.Reader) error {
	if c.buf == nil {
		c.buf = make([]byte, bufferSize)
	}
	for {
		n, readErr := Fill(r, c.buf)
		if err := c.write(w, c.buf[:n]); err != nil {
			return err
		}
		if readErr == io.EOF { //nolint:errorlint // a wrapped EOF is a source that was cut short
			return nil
		}
		if readErr != nil {
			return readErr
		}
	}
}

// Fill is like [io.ReadFull], but returns the reader's error unchanged.
func Fill(r io.Reader, buf []byte) (n int, err error) {
	for n < len(buf) && err == nil {
		var more int
		more, err = r.Read(buf[n:])
		n += more
	}
	return n, err
}

var zeros [blockSize]byte

// write writes p to w as runs of data and, if FindHoles is set, of holes.
func (c *Copier) write(w provider.TreeWriter, p []byte) (err error) {
	isHole := func(at int) bool { return c.FindHoles && bytes.HasPrefix(p[at:], zeros[:]) }
	for len(p) > 0 {
		hole := isHole(0)
		end := 0
		for end < len(p) && isHole(end) == hole {
			end = min(end+blockSize, len(p))
		}
		if hole {
			err = w.Hole(int64(end))
		} else {
			err = w.Data(p[:end])
		}
		if err != nil {
			return err
		}
		p = p[end:]
	}
	return nil
}

// Rewrite returns a writer that passes each entry through edit and on to w. If edit returns false, the entry and its
// contents are dropped.
func Rewrite(w provider.TreeWriter, edit func(*provider.Entry) (keep bool)) provider.TreeWriter {
	return &rewriter{to: w, edit: edit}
}

// A rewriter is the writer that [Rewrite] returns. Its field keep says whether the current entry was passed on.
type rewriter struct {
	to   provider.TreeWriter
	edit func(*provider.Entry) bool
	keep bool
}

func (r *rewriter) Entry(e provider.Entry) error {
	r.keep = r.edit(&e)
	if !r.keep {
		return nil
	}
	return r.to.Entry(e)
}

func (r *rewriter) Data(p []byte) error {
	if !r.keep {
		return nil
	}
	return r.to.Data(p)
}

func (r *rewriter) Hole(size int64) error {
	if !r.keep {
		return nil
	}
	return r.to.Hole(size)
}

// At adds path to err, which may be nil.
func At(path string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%.256q: %w", path, err)
}
