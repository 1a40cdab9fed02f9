package wasm

import (
	"sync"

	"github.com/tetratelabs/wazero/experimental"
)

// unlimited is more than any host has, and small enough for arithmetic.
const unlimited = 1 << 56

// A budget is an amount of memory, or a number of commands, that a sandbox's commands share. A zero limit means
// no limit.
type budget struct {
	mu          sync.Mutex // guards limit and used
	limit, used int64
}

// take charges n, and reports whether n fitted. If not, nothing is charged.
func (b *budget) take(n int64) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.limit > 0 && n > b.limit-b.used {
		return false
	}
	b.used += n
	return true
}

// give refunds n.
func (b *budget) give(n int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.used -= n
}

// available returns how much take would grant now.
func (b *budget) available() int64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.limit == 0 {
		return unlimited
	}
	return b.limit - b.used
}

func (b *budget) taken() int64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.used
}

// A linearMemory is a command's memory, charged to the sandbox as it grows.
type linearMemory struct {
	budget *budget
	// exhausted kills the command, as a kernel would, so that the result says why.
	exhausted func()

	region  region
	charged int64
}

func (m *linearMemory) Allocate(_, most uint64) experimental.LinearMemory {
	m.region.most = most // the limit may be raised while the command runs
	return m
}

func (m *linearMemory) Reallocate(size uint64) []byte {
	if more := int64(size) - m.charged; m.budget.take(more) {
		m.charged += more
		if memory, err := m.region.grow(size); err == nil {
			return memory
		}
	}
	m.exhausted()
	return nil
}

// Free does nothing, since wazero calls it while guest code is on the stack. release frees the memory later.
func (m *linearMemory) Free() {}

func (m *linearMemory) release() {
	m.region.free()
	m.budget.give(m.charged)
}
