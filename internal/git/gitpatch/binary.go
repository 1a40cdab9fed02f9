package gitpatch

import (
	"bufio"
	"encoding/binary"
	"fmt"

	"github.com/klauspost/compress/zlib"
)

const (
	// lineLengths holds the letter that starts a line of 1, 2, ... 52 bytes.
	lineLengths = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
	digits      = "0123456789" + lineLengths + "!#$%&()*+-;<=>?@^_`{|}~"
)

// writeBinary writes a binary patch, which has the whole of both sides.
func writeBinary(w *bufio.Writer, old, current Side) error {
	fmt.Fprintln(w, "GIT binary patch")
	if err := writeLiteral(w, current); err != nil {
		return err
	}
	return writeLiteral(w, old) // for git apply --reverse
}

// writeLiteral writes the whole contents of s as a binary hunk: compressed with zlib, in git's base 85.
func writeLiteral(w *bufio.Writer, s Side) error {
	fmt.Fprintf(w, "literal %d\n", s.Size)
	lines := &base85Writer{to: w}
	packed := zlib.NewWriter(lines)
	if err := s.copyTo(packed); err != nil {
		return err
	}
	if err := packed.Close(); err != nil {
		return err
	}
	if err := lines.endLine(); err != nil {
		return err
	}
	return w.WriteByte('\n')
}

// A base85Writer encodes bytes as the lines of a binary hunk. The first count bytes of line are not yet written.
type base85Writer struct {
	to    *bufio.Writer
	line  [len(lineLengths)]byte
	count int
}

func (b *base85Writer) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0; {
		n := copy(b.line[b.count:], rest)
		rest = rest[n:]
		b.count += n
		if b.count == len(b.line) {
			if err := b.endLine(); err != nil {
				return 0, err
			}
		}
	}
	return len(p), nil
}

// endLine encodes and writes the pending bytes, if there are any.
func (b *base85Writer) endLine() error {
	if b.count == 0 {
		return nil
	}
	clear(b.line[b.count:])
	text := append(b.to.AvailableBuffer(), lineLengths[b.count-1])
	for at := 0; at < b.count; at += 4 {
		group := binary.BigEndian.Uint32(b.line[at:])
		for unit := uint32(85 * 85 * 85 * 85); unit > 0; unit /= 85 {
			text = append(text, digits[group/unit%85])
		}
	}
	b.count = 0
	_, err := b.to.Write(append(text, '\n'))
	return err
}
