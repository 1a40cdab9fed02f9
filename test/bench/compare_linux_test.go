package bench

import (
	"flag"
	"testing"
	"time"
)

var leastRounds = flag.Int("rounds", 3, "how many rounds each row has at least, however long they take")

// sized picks the usual size or, for a run that only shows that all works, a tiny one.
func sized(usual, tiny int) int {
	if testing.Short() {
		return tiny
	}
	return usual
}

// A side sets one round up. It returns the work to time, and may return what follows that, untimed.
type side func() (work, after func())

func always(work func()) side { return func() (_, _ func()) { return work, nil } }

func (s side) time() (milliseconds float64) {
	work, after := s()
	began := time.Now()
	work()
	took := time.Since(began)
	if after != nil {
		after()
	}
	return took.Seconds() * 1000
}

func (g goal) compare(b *testing.B, ours, theirs side) { g.measure(b, "ms", ours.time, theirs.time) }

// measure alternates between the two, after a round that warms them up.
func (g goal) measure(b *testing.B, unit string, ours, theirs func() float64) {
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
