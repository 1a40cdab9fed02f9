package relay

import (
	"io"
)

// The buffer of a [Copy] starts at minBuffer bytes, and doubles up to maxBuffer each time that a read fills it.
const minBuffer, maxBuffer = 32 << 10, 256 << 10

// Copy is like [io.Copy], but its buffer grows with the traffic. A quiet connection then costs little memory, and a
// busy one few system calls.
func Copy(to io.Writer, from io.Reader) (written int64, _ error) {
	buf := make([]byte, minBuffer)
	for {
		n, readErr := from.Read(buf)
		if n > 0 {
			accepted, err := to.Write(buf[:n])
			written += int64(accepted)
			if err != nil {
				return written, err
			}
		}
		if readErr == io.EOF { // an error that only wraps it is a failure, as for io.Copy
			return written, nil
		}
		if readErr != nil {
			return written, readErr
		}
		if n == len(buf) && n < maxBuffer {
			buf = make([]byte, 2*n)
		}
	}
}
