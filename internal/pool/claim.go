package pool

import (
	"context"
	"time"
)

// Claim returns a live member that nobody has had, and starts one if the pool is empty.
// It first calls admit with the member's Launcher, so that a bad claim costs no member.
func (p *Pool) Claim(ctx context.Context, admit func(Launcher) error) (Member, error) {
	for ctx.Err() == nil {
		p.mu.Lock()
		t := p.template
		p.mu.Unlock()
		if t == nil {
			return nil, errPoolClosed
		}
		if err := admit(t.Launcher); err != nil {
			return nil, err
		}
		member, err := p.claimFrom(ctx, t)
		if member != nil || err != nil {
			return member, err
		}
	}
	return nil, context.Cause(ctx)
}

// claimFrom returns neither a member nor an error if the claim is to be tried again,
// because the template has been replaced or the member was dead.
func (p *Pool) claimFrom(ctx context.Context, t *template) (Member, error) {
	var member Member
	isCurrent := false
	p.updateIfCurrent(t, func() {
		isCurrent = true
		member = p.takeIdleLocked()
		if member == nil {
			t.users.Add(1) // under the lock, so that t.cleanUp has not begun
		}
	})
	switch {
	case !isCurrent:
		return nil, nil
	case member == nil:
		defer t.users.Done()
		return t.startForClaim(ctx)
	}
	isFirm := member.MakeShareFirm()
	if isFirm && member.IsAlive(ctx) {
		return member, nil
	}
	_ = member.Discard(errRetired) // an event reports it
	return nil, nil
}

// takeIdleLocked returns the oldest idle member. If there is none, it raises the target and returns nil.
func (p *Pool) takeIdleLocked() Member {
	now := time.Now()
	if len(p.idle) == 0 {
		p.stats.Misses++
		p.stats.Target = min(p.stats.Target+1, p.template.Max)
		p.shrinkAt = now.Add(shrinkInterval)
		return nil
	}
	m := p.idle[0]
	close(m.claimed)
	p.idle = p.idle[1:]
	p.stats.Hits++
	p.backoff = 0
	if len(p.idle) == 0 {
		p.refillAt = now
	} else if len(p.idle)+1 == p.stats.Target {
		p.refillAt = now.Add(refillDelay)
	}
	return m.Member
}

// startForClaim returns neither a member nor an error if the template is retired meanwhile.
func (t *template) startForClaim(ctx context.Context) (Member, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(t.current, cancel)()
	member, _, err := t.start(ctx, StartOptions{})
	if t.current.Err() == nil {
		return member, err
	}
	if member != nil {
		_ = member.Discard(errRetired) // an event reports it
	}
	return nil, nil
}
