package gitpatch

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/klauspost/compress/zlib"
)

const (
	// lineLengths has the letter for each count of bytes in a line, from one.
	lineLengths = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
	digits      = "0123456789" + lineLengths + "!#$%&()*+-;<=>?@^_`{|}~"
)

func writeLiteral(w *bufio.Writer, s Side) error {
	fmt.Fprintf(w, "literal %d\n", s.Size)
	lines := &base85{to: w}
	packed := zlib.NewWriter(lines)
	if err := errors.Join(s.copyTo(packed), packed.Close(), lines.endLine()); err != nil {
		return err
	}
	return w.WriteByte('\n')
}

type base85 struct {
	to    *bufio.Writer
	line  [len(lineLengths)]byte
	count int
}

func (b *base85) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0; {
		n := copy(b.line[b.count:], rest)
		if rest, b.count = rest[n:], b.count+n; b.count == len(b.line) {
			if err := b.endLine(); err != nil {
				return 0, err
			}
		}
	}
	return len(p), nil
}

func (b *base85) endLine() error {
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
