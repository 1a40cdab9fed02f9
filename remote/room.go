package remote

import (
	"fmt"
	"io"
	"math"

	"github.com/sandbox/sandbox/provider"
)

// A room is the bytes that the far side may still have this machine store for one sandbox, without a snapshot's checks.
type room int64

// roomFor returns the room for what one of a sandbox's limits bounds. It is generous, since an engine adds to memory,
// and a renamed directory comes whole.
func roomFor(limit, slack int64) *room {
	if limit == 0 || limit > math.MaxInt64/4 {
		return new(room(math.MaxInt64))
	}
	return new(room(2*limit + slack))
}

func roomForMemory(limit int64) *room { return roomFor(limit, 256<<20) }
func roomForFiles(limit int64) *room  { return roomFor(limit, 16<<30) }

// reader takes what is read from r out of the room.
func (left *room) reader(r io.Reader) io.Reader { return roomReader{r, left} }

type roomReader struct {
	from io.Reader
	left *room
}

func (r roomReader) Read(p []byte) (int, error) {
	n, err := r.from.Read(p)
	*r.left -= room(n)
	if *r.left < 0 {
		return 0, fmt.Errorf("%w: the far side sends far more than the sandbox's limits allow", provider.ErrLimit)
	}
	return n, err
}
