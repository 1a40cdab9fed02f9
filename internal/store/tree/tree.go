// Package tree moves directory trees, exactly, between a filesystem, a byte
// stream and a [provider.TreeWriter].
package tree

import (
	"bytes"
	"fmt"
	"io"
	"strings"

	"github.com/sandbox/sandbox/provider"
)

const (
	// MaxDepth bounds how directories nest, since each level costs a descriptor.
	MaxDepth = 256
	// MaxName bounds one element of a path.
	MaxName = 255

	blockSize  = 4096
	bufferSize = 256 << 10

	// OpaqueMark is the one that layers on the host have, and that an overlay mounted without root reads.
	OpaqueMark = "user.overlay.opaque"
)

// ErrTooDeep is a tree past [MaxDepth].
var ErrTooDeep = fmt.Errorf("%w: directories nest more than %d deep", provider.ErrLimit, MaxDepth)

// ValidName reports whether name can be one element of a path.
func ValidName(name string) bool {
	return name != "" && name != "." && name != ".." && len(name) <= MaxName && !strings.ContainsAny(name, "/\x00")
}

// KeepsXattr is false for the attributes that overlayfs or a host's security
// modules would obey, which are not the guest's to set.
func KeepsXattr(name string) bool {
	return name == "security.capability" || name == "system.posix_acl_access" || name == "system.posix_acl_default" ||
		strings.HasPrefix(name, "user.") && !strings.HasPrefix(name, "user.overlay.")
}

// Join is [path.Join] for a path that is clean, and one name.
func Join(dir, name string) string {
	if dir == "." {
		return name
	}
	return dir + "/" + name
}

// Within reports whether name is dir or lies under it. Both are clean and have slashes.
func Within(dir, name string) bool {
	return name == dir || strings.HasPrefix(name, strings.TrimSuffix(dir, "/")+"/")
}

// A Copier writes files' contents, through one buffer.
type Copier struct {
	// FindHoles takes blocks of zeros for holes, for a source that cannot say where they are.
	FindHoles bool
	buf       []byte
}

// Copy writes all of r.
func (c *Copier) Copy(w provider.TreeWriter, r io.Reader) error {
	if c.buf == nil {
		c.buf = make([]byte, bufferSize)
	}
	for {
		n, readErr := Fill(r, c.buf)
		if err := c.write(w, c.buf[:n]); err != nil {
			return err
		}
		if readErr == io.EOF { //nolint:errorlint // a wrapped one is a source that was cut short
			return nil
		}
		if readErr != nil {
			return readErr
		}
	}
}

// Fill is like [io.ReadFull], but leaves the reader's error as it is.
func Fill(r io.Reader, buf []byte) (n int, err error) {
	for n < len(buf) && err == nil {
		var more int
		more, err = r.Read(buf[n:])
		n += more
	}
	return n, err
}

var zeros [blockSize]byte

func (c *Copier) write(w provider.TreeWriter, p []byte) (err error) {
	isHole := func(at int) bool { return c.FindHoles && bytes.HasPrefix(p[at:], zeros[:]) }
	for len(p) > 0 && err == nil {
		hole, end := isHole(0), 0
		for end < len(p) && isHole(end) == hole {
			end = min(end+blockSize, len(p))
		}
		if hole {
			err = w.Hole(int64(end))
		} else {
			err = w.Data(p[:end])
		}
		p = p[end:]
	}
	return err
}

// Rewrite returns a writer that passes each entry through edit, which may drop it.
func Rewrite(w provider.TreeWriter, edit func(*provider.Entry) (keep bool)) provider.TreeWriter {
	return &rewriter{to: w, edit: edit}
}

type rewriter struct {
	to   provider.TreeWriter
	edit func(*provider.Entry) bool
	keep bool
}

func (r *rewriter) Entry(e provider.Entry) error {
	if r.keep = r.edit(&e); !r.keep {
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

// At says which path an error is about.
func At(path string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%.256q: %w", path, err)
}
