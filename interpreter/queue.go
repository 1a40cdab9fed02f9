package interpreter

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/sandbox/sandbox"
)

// A queue orders the calls on one context, however many times it has been opened. A sandbox has one
// owner, so all the calls are in this process. A queue exists only while there are calls.
type queue struct {
	key queueKey
	// kernelLock is full while a call has the kernel. It is a channel so that a waiting call can give up.
	kernelLock chan struct{}
	// interrupts carries requests to the call that has the kernel, which answers each once the kernel is idle.
	interrupts chan chan<- error
	// current describes the context while that call may be replacing the kernel.
	current atomic.Pointer[settings]

	// The mutex of queues guards the fields below.
	calls int
	// admitted is shared by the cells that have joined since the last cancelCells, which cancels it.
	admitted       context.Context
	cancelAdmitted context.CancelCauseFunc
}

type queueKey struct{ sandbox, context string }

// queues has the queue of each context that is in use. Its mutex guards the map.
var queues = struct {
	sync.Mutex
	all map[queueKey]*queue
}{all: map[queueKey]*queue{}}

// joinQueue counts a call into the queue of a context, which it makes if need be. The caller must call leave.
func joinQueue(sb sandbox.Sandbox, id string) *queue {
	key := queueKey{sb.Info().ID, id}
	queues.Lock()
	defer queues.Unlock()
	q := queues.all[key]
	if q == nil {
		q = &queue{key: key, kernelLock: make(chan struct{}, 1), interrupts: make(chan chan<- error)}
		q.admitted, q.cancelAdmitted = context.WithCancelCause(context.Background())
		queues.all[key] = q
	}
	q.calls++
	return q
}

// leave counts a call out of the queue, and drops the queue with the last call.
func (q *queue) leave() {
	queues.Lock()
	defer queues.Unlock()
	q.calls--
	if q.calls == 0 {
		delete(queues.all, q.key)
	}
}

// lock waits until the caller has the kernel to itself, or until ctx ends.
func (q *queue) lock(ctx context.Context) error {
	select {
	case q.kernelLock <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (q *queue) unlock() {
	q.current.Store(nil)
	<-q.kernelLock
}

// admission returns a context that the next cancelCells cancels.
func (q *queue) admission() context.Context {
	queues.Lock()
	defer queues.Unlock()
	return q.admitted
}

// cancelCells fails the cells that are running or waiting now with cause. Later cells are admitted.
func (q *queue) cancelCells(cause error) {
	queues.Lock()
	defer queues.Unlock()
	q.cancelAdmitted(cause)
	q.admitted, q.cancelAdmitted = context.WithCancelCause(context.Background())
}

// busyContexts returns the settings of the contexts in sb whose kernel a call has locked, by id.
func busyContexts(sb sandbox.Sandbox) map[string]settings {
	id := sb.Info().ID
	found := map[string]settings{}
	queues.Lock()
	defer queues.Unlock()
	for key, q := range queues.all {
		if s := q.current.Load(); key.sandbox == id && s != nil {
			found[s.ID] = *s
		}
	}
	return found
}
