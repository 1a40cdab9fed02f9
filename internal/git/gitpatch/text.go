package gitpatch

import (
	"bufio"
	"bytes"

	"github.com/rogpeppe/go-internal/diff"
)

// maxLines bounds the lines of both sides together, since the diff takes about 100 bytes of memory for each line,
// however short. A change with more lines gets a binary patch.
const maxLines = 1 << 20

// writeText writes the unified diff of two text files. Package diff anchors on the lines that occur once on each
// side, so it takes O(n log n) time and linear memory whatever a guest has written. The diff need not be minimal.
func writeText(w *bufio.Writer, old, current Side) error {
	var before, after bytes.Buffer
	if err := old.copyTo(&before); err != nil {
		return err
	}
	if err := current.copyTo(&after); err != nil {
		return err
	}
	newline := []byte("\n")
	if bytes.Count(before.Bytes(), newline)+bytes.Count(after.Bytes(), newline) > maxLines {
		return writeBinary(w, old, current)
	}
	unified := diff.Diff(label("a/", old), before.Bytes(), label("b/", current), after.Bytes())
	// The first line is "diff OLD NEW". writeHeader has written git's form of that line.
	_, unified, _ = bytes.Cut(unified, newline)
	_, err := w.Write(unified)
	return err
}
