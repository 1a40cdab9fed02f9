// Package gitpatch writes changes to files as a patch that git apply accepts. A [Change] has two sides: the
// file before and the file after.
package gitpatch

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"strings"

	"github.com/sandbox/sandbox/internal/git/gitrepo"
)

// A Side is a file before or after a change. The zero value is no file.
type Side struct {
	Path string
	Mode gitrepo.Mode
	// ID is git's object id of the contents.
	ID   []byte
	Size int64
	// Binary selects a binary patch, which streams the whole contents. A text patch holds both sides in memory.
	Binary bool
	// Copy writes the contents, or a link's target.
	Copy func(io.Writer) error
}

func (s Side) exists() bool { return s.Mode != 0 }

// copyTo writes the contents to w. A side that does not exist is empty.
func (s Side) copyTo(w io.Writer) error {
	if !s.exists() {
		return nil
	}
	return s.Copy(w)
}

// A Change is what became of one file.
type Change struct {
	Old, New Side
	// Similarity is the percentage of a renamed file that stayed.
	Similarity int
}

// Write adds a change to a patch. An error in writing may show only when w is flushed.
func Write(w *bufio.Writer, c Change) error {
	old, current := c.Old, c.New
	switch {
	case !old.exists():
		old.Path = current.Path
		old.ID = make([]byte, len(current.ID))
	case !current.exists():
		current.Path = old.Path
		current.ID = make([]byte, len(old.ID))
	case (old.Mode == gitrepo.Link) != (current.Mode == gitrepo.Link):
		// Git has no form for a change of type, so the file is removed and then added.
		if err := Write(w, Change{Old: old}); err != nil {
			return err
		}
		return Write(w, Change{New: current})
	}
	writeHeader(w, old, current, c.Similarity)
	switch {
	case bytes.Equal(old.ID, current.ID), old.Size+current.Size == 0:
		return nil
	case old.Binary || current.Binary:
		return writeBinary(w, old, current)
	}
	return writeText(w, old, current)
}

// writeHeader writes the "diff --git" line, and the lines about modes, a rename and object ids.
func writeHeader(w *bufio.Writer, old, current Side, similarity int) {
	fmt.Fprintf(w, "diff --git %s %s\n", quote("a/"+old.Path), quote("b/"+current.Path))
	var sameMode string
	switch {
	case !old.exists():
		fmt.Fprintf(w, "new file mode %o\n", current.Mode)
	case !current.exists():
		fmt.Fprintf(w, "deleted file mode %o\n", old.Mode)
	case old.Mode != current.Mode:
		fmt.Fprintf(w, "old mode %o\nnew mode %o\n", old.Mode, current.Mode)
	default:
		sameMode = fmt.Sprintf(" %o", old.Mode)
	}
	if old.Path != current.Path {
		fmt.Fprintf(w, "similarity index %d%%\nrename from %s\nrename to %s\n",
			similarity, quote(old.Path), quote(current.Path))
	}
	// Unless it is told that a link has moved, git lets no directory take its place.
	if !bytes.Equal(old.ID, current.ID) || old.Mode == gitrepo.Link {
		fmt.Fprintf(w, "index %x..%x%s\n", old.ID, current.ID, sameMode)
	}
}

// label returns the name of s for a "---" or "+++" line.
func label(prefix string, s Side) string {
	if !s.exists() {
		return "/dev/null"
	}
	return quote(prefix + s.Path)
}

// quote quotes a path as git does. It also quotes a path with spaces, so that no header is ambiguous.
func quote(path string) string {
	var quoted []byte
	for _, c := range []byte(path) {
		switch {
		case c == '"' || c == '\\':
			quoted = append(quoted, '\\', c)
		case c < ' ' || c > '~':
			quoted = fmt.Appendf(quoted, `\%03o`, c)
		default:
			quoted = append(quoted, c)
		}
	}
	if len(quoted) == len(path) && !strings.Contains(path, " ") {
		return path
	}
	return `"` + string(quoted) + `"`
}
