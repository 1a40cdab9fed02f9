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
	// compiling lets one module be compiled at a time, since a worker counts on all the memory that is free.
	compiling ctxMutex

	mu sync.Mutex // guards holders
	// holders counts the commands that run each module.
	holders map[*module]int
}

func newAccount(memory *budget) *account {
	return &account{memory: memory, compiling: newCtxMutex(), holders: map[*module]int{}}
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

// errNoRoom is the error for a module that cannot be compiled or kept within the available memory.
func errNoRoom(available int64) error {
	return fmt.Errorf("%w: compiling the module needs more than the %d MiB of memory that are left; "+
		"raise the memory limit", provider.ErrLimit, available>>20)
}

// A ctxMutex is a lock whose wait a context can end.
type ctxMutex chan struct{}

func newCtxMutex() ctxMutex { return make(ctxMutex, 1) }

func (m ctxMutex) lock(ctx context.Context) error {
	select {
	case m <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (m ctxMutex) unlock() { <-m }
