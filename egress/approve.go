package egress

import (
	"context"
	"sync"
	"time"
)

const maxApprovals = 1024

// approvals asks about each endpoint once, however many connections wait.
type approvals struct {
	mu      sync.Mutex
	answers map[endpoint]*approval
}

type approval struct {
	given chan struct{}
	// granted and withdrawn are set before given is closed.
	granted, withdrawn bool
}

// ask returns nil, or a denial.
func (a *approvals) ask(ctx context.Context, to endpoint, opts Options) error {
	for opts.Approve != nil && ctx.Err() == nil {
		answer, isNew := a.entry(to)
		switch {
		case answer == nil:
			return deny(to, TooManyApprovals)
		case isNew:
			answer.granted = opts.Approve(ctx, Event{Time: time.Now(), Sandbox: opts.Sandbox, Kind: Connection, Host: to.host, Port: to.port})
			if answer.withdrawn = !answer.granted && ctx.Err() != nil; answer.withdrawn {
				a.forget(to) // the guest gave up before anyone decided
			}
			close(answer.given)
		}
		select {
		case <-answer.given:
			if answer.granted {
				return nil
			}
			if !answer.withdrawn {
				return deny(to, NotAllowed)
			}
		case <-ctx.Done():
		}
	}
	return deny(to, NotAllowed)
}

func (a *approvals) entry(to endpoint) (_ *approval, isNew bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if answer := a.answers[to]; answer != nil || len(a.answers) == maxApprovals {
		return answer, false
	}
	if a.answers == nil {
		a.answers = map[endpoint]*approval{}
	}
	a.answers[to] = &approval{given: make(chan struct{})}
	return a.answers[to], true
}

func (a *approvals) forget(to endpoint) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.answers, to)
}
