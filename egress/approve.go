package egress

import (
	"context"
	"sync"
	"time"
)

const maxApprovals = 1024

// approvals remembers the answers of [Options.Approve], so that each endpoint is asked about once, however many
// connections wait.
type approvals struct {
	mu      sync.Mutex // guards answers
	answers map[endpoint]*approval
}

// An approval is one question to [Options.Approve]. given is closed once the call has returned.
type approval struct {
	given chan struct{}
	// granted and withdrawn are set before given is closed. withdrawn says that the connection which asked ended
	// before the answer, so another connection must ask again.
	granted, withdrawn bool
}

// ask waits for the answer about an endpoint. It returns nil or a [*Denial].
func (a *approvals) ask(ctx context.Context, to endpoint, opts Options) error {
	for opts.Approve != nil && ctx.Err() == nil {
		answer, isNew := a.entry(to)
		switch {
		case answer == nil:
			return deny(to, TooManyApprovals)
		case isNew:
			asked := Event{Time: time.Now(), Sandbox: opts.Sandbox, Kind: Connection, Host: to.host, Port: to.port}
			answer.granted = opts.Approve(ctx, asked)
			answer.withdrawn = !answer.granted && ctx.Err() != nil
			if answer.withdrawn {
				a.forget(to)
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

// entry returns the approval for an endpoint, or nil if there are too many. If isNew, the caller must ask.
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
