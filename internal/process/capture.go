package process

import "cmp"

const defaultMaxCapture = 1 << 20

// A capture keeps the start and the end of a stream. The start says what a
// command set out to do, and the end how it failed.
type capture struct {
	headSize, tailSize int
	head, tail         []byte // tail may hold up to twice its size
	total              int64
}

func newCapture(size int) *capture {
	size = cmp.Or(size, defaultMaxCapture)
	return &capture{headSize: size / 2, tailSize: size - size/2}
}

func (c *capture) Write(p []byte) (int, error) {
	c.total += int64(len(p))
	n := min(len(p), c.headSize-len(c.head))
	c.head = append(c.head, p[:n]...)
	c.tail = append(c.tail, p[n:]...)
	if len(c.tail)/2 > c.tailSize {
		c.tail = append(c.tail[:0], c.end()...)
	}
	return len(p), nil
}

// end returns the part of c.tail that is to be kept.
func (c *capture) end() []byte { return c.tail[max(0, len(c.tail)-c.tailSize):] }

// finish joins the start and the end, and counts the bytes that were left out between them.
func (c *capture) finish() (kept []byte, dropped int64) {
	c.head = append(c.head, c.end()...)
	return c.head, c.total - int64(len(c.head))
}
