// Package stall writes to writers that may block for ever, and gives up on them when it is told to.
package stall

import (
	"context"
	"errors"
	"io"
	"time"
)

// MaxWrite is how long one write may take after [Guard.LimitEach].
const MaxWrite = 2 * time.Second

// ErrStalled is a write that was given up on. It may still be in progress.
var ErrStalled = errors.New("the output's reader has stalled")

// A Guard waits for each write for as long as that takes, until it is given a limit.
// The limits may be set from any goroutine, but writes must not overlap.
type Guard struct {
	// eachIsLimited and allAreLimited end when LimitEach and LimitAll are called.
	eachIsLimited, allAreLimited context.Context
	limitEach, limitAll          context.CancelFunc

	graceLeft  time.Duration
	hasStalled bool
	// buffer holds a copy of the data, since a stalled write outlasts the call that began it.
	buffer  []byte
	written chan error
}

// NewGuard returns a guard whose writes may take grace in all, from the call of LimitAll on.
func NewGuard(grace time.Duration) *Guard {
	g := &Guard{graceLeft: grace, written: make(chan error, 1)}
	g.eachIsLimited, g.limitEach = context.WithCancel(context.Background())
	g.allAreLimited, g.limitAll = context.WithCancel(context.Background())
	return g
}

// LimitEach gives the write in progress, and each later one, [MaxWrite]. A slow writer still gets everything.
func (g *Guard) LimitEach() { g.limitEach() }

// LimitAll gives the write in progress and all later ones together the guard's grace.
func (g *Guard) LimitAll() { g.limitAll() }

// HasStalled reports whether a write has returned [ErrStalled]. It must not be called during a Write.
func (g *Guard) HasStalled() bool { return g.hasStalled }

// Write writes all of data to w. Once it has returned [ErrStalled], it writes nothing more to any writer.
func (g *Guard) Write(w io.Writer, data []byte) error {
	if g.hasStalled {
		return ErrStalled
	}
	g.buffer = append(g.buffer[:0], data...)
	go func() {
		_, err := w.Write(g.buffer)
		g.written <- err
	}()

	var tooLong, graceOver <-chan time.Time
	var graceBegan time.Time
	eachIsLimited, allAreLimited := g.eachIsLimited.Done(), g.allAreLimited.Done()
	for !g.hasStalled {
		select {
		case err := <-g.written:
			if graceOver != nil {
				g.graceLeft -= time.Since(graceBegan)
			}
			return err
		case <-eachIsLimited:
			eachIsLimited = nil
			tooLong = time.After(MaxWrite)
		case <-allAreLimited:
			allAreLimited = nil
			graceOver = time.After(g.graceLeft)
			graceBegan = time.Now()
		case <-tooLong:
			g.hasStalled = true
		case <-graceOver:
			g.hasStalled = true
		}
	}
	return ErrStalled
}
