package wasm

import (
	"context"
	"fmt"
	"sync"

	"github.com/sandbox/sandbox/provider"
)

// An account charges one sandbox, or one image, for compiling modules and for keeping them in memory.
type account struct {
	memory *budget
	// compiling lets one module be compiled at a time, since the worker plans with all the memory that is free.
	compiling turn

	mu      sync.Mutex
	holders map[*module]int
}

func newAccount(memory *budget) *account {
	return &account{memory: memory, compiling: newTurn(), holders: map[*module]int{}}
}

// hold charges for the code of m, once for all the commands that run it.
func (a *account) hold(m *module) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.holders[m] == 0 && !a.memory.take(m.size) {
		return errNoRoom(a.memory.available())
	}
	a.holders[m]++
	return nil
}

// drop undoes one call of hold.
func (a *account) drop(m *module) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.holders[m]--
	if a.holders[m] == 0 {
		delete(a.holders, m)
		a.memory.give(m.size)
	}
}

func errNoRoom(available int64) error {
	return fmt.Errorf("%w: compiling it needs more than the %d MiB of memory that are left; raise the memory limit",
		provider.ErrLimit, available>>20)
}

// A turn is a lock that a caller can stop waiting for.
type turn chan struct{}

func newTurn() turn { return make(turn, 1) }

func (t turn) take(ctx context.Context) error {
	select {
	case t <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (t turn) give() { <-t }
