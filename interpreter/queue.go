package interpreter

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/sandbox/sandbox"
)

// A queue orders the calls on one context, through however many Opens. A sandbox has one
// owner, so all of them are in this process. It exists only while there are any.
type queue struct {
	key queueKey
	// turn is full while a call has the kernel.
	turn chan struct{}
	// interrupts go to that call, which answers once the kernel is idle.
	interrupts chan chan<- error
	// current describes the context while that call may be replacing its kernel.
	current atomic.Pointer[settings]

	// The lock of queues guards these.
	calls      int
	welcome    context.Context
	endWelcome context.CancelCauseFunc
}

type queueKey struct{ sandbox, context string }

var queues = struct {
	sync.Mutex
	all map[queueKey]*queue
}{all: map[queueKey]*queue{}}

func join(sb sandbox.Sandbox, id string) *queue {
	key := queueKey{sb.Info().ID, id}
	queues.Lock()
	defer queues.Unlock()
	q := queues.all[key]
	if q == nil {
		q = &queue{key: key, turn: make(chan struct{}, 1), interrupts: make(chan chan<- error)}
		q.welcome, q.endWelcome = context.WithCancelCause(context.Background())
		queues.all[key] = q
	}
	q.calls++
	return q
}

func (q *queue) leave() {
	queues.Lock()
	defer queues.Unlock()
	if q.calls--; q.calls == 0 {
		delete(queues.all, q.key)
	}
}

func (q *queue) take(ctx context.Context) error {
	select {
	case q.turn <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (q *queue) release() {
	q.current.Store(nil)
	<-q.turn
}

// ticket ends at the next dismiss, with its cause.
func (q *queue) ticket() context.Context {
	queues.Lock()
	defer queues.Unlock()
	return q.welcome
}

// dismiss sends away the cells that are running or waiting now.
func (q *queue) dismiss(cause error) {
	queues.Lock()
	defer queues.Unlock()
	q.endWelcome(cause)
	q.welcome, q.endWelcome = context.WithCancelCause(context.Background())
}

func inUse(sb sandbox.Sandbox) map[string]settings {
	id, found := sb.Info().ID, map[string]settings{}
	queues.Lock()
	defer queues.Unlock()
	for key, q := range queues.all {
		if s := q.current.Load(); key.sandbox == id && s != nil {
			found[s.ID] = *s
		}
	}
	return found
}
