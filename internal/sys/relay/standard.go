package relay

import (
	"io"
	"os"
)

// Standard returns this process's standard input and output as one stream. Close ends a Read that is waiting, which
// closing the input itself would not.
func Standard() io.ReadWriteCloser {
	input, feed := io.Pipe()
	go func() {
		_, err := io.Copy(feed, os.Stdin)
		feed.CloseWithError(err)
	}()
	return struct {
		io.ReadCloser
		io.Writer
	}{input, os.Stdout}
}
