package bench

import (
	"flag"
	"testing"
	"time"
)

var leastRounds = flag.Int("rounds", 7, "how many rounds each row has at least, however long they take")

// sized picks the usual size or, for a run that only shows that all works, a tiny one.
func sized(usual, tiny int) int {
	if testing.Short() {
		return tiny
	}
	return usual
}

// benchSide is one side of a comparison. A call sets one round up, and returns the work to time, and perhaps an
// untimed step to run after the work.
type benchSide func() (work, after func())

// always returns a side that needs no setting up.
func always(work func()) benchSide { return func() (_, _ func()) { return work, nil } }

func (s benchSide) time() (milliseconds float64) {
	work, after := s()
	began := time.Now()
	work()
	took := time.Since(began)
	if after != nil {
		after()
	}
	return took.Seconds() * 1000
}

func (g comparison) compare(b *testing.B, ours, theirs benchSide) {
	g.measure(b, "ms", ours.time, theirs.time)
}

// measure alternates between ours and theirs, after a round that warms both up, and records the row.
func (g comparison) measure(b *testing.B, unit string, ours, theirs func() float64) {
	var our, their []float64
	round := func() { our, their = append(our, ours()), append(their, theirs()) }
	if !testing.Short() {
		round()
		our, their = nil, nil
	}
	for b.Loop() {
		round()
	}
	for len(our) < sized(*leastRounds, 1) {
		round()
	}
	g.record(b, unit, our, their)
}
