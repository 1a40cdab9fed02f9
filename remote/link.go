package remote

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	mathrand "math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/sandbox/sandbox/internal/proto/tether"
	"github.com/sandbox/sandbox/internal/proto/via"
	"github.com/sandbox/sandbox/internal/sys/wake"
)

const (
	// greetingTimeout leaves time for a virtual machine to boot, or for a user to touch a key.
	greetingTimeout = time.Minute
	// firstPatience takes the place of the patience until a session has begun.
	firstPatience = 10 * time.Second
	// endTimeout is how long the far side may take to confirm the end of a session.
	endTimeout = 2 * time.Second
	// The delay before a link connects again is minReconnectDelay, plus a random part of up to maxReconnectJitter.
	minReconnectDelay  = 50 * time.Millisecond
	maxReconnectJitter = 5 * time.Second
)

// A link is the stream of one session. It runs over one run of the machine's command after another.
type link struct {
	*tether.Stream
	machine *machine
	// session is the far side's name for the stream. Only stayConnected uses it.
	session string

	// disconnect ends the current run and stops reconnecting. done is closed when that has happened.
	disconnect context.CancelFunc
	done       chan struct{}
	err        atomic.Pointer[error]
}

// openLink connects in the background.
func (m *machine) openLink() *link {
	ctx, disconnect := context.WithCancel(context.Background())
	l := &link{Stream: tether.New(), machine: m, disconnect: disconnect, done: make(chan struct{})}
	go func() {
		defer close(l.done)
		if err := l.stayConnected(ctx); err != nil {
			l.err.Store(&err)
			l.Close()
		}
	}()
	return l
}

// failure returns why the link has failed by itself, or nil.
func (l *link) failure() error {
	if err := l.err.Load(); err != nil {
		return *err
	}
	return nil
}

// stayConnected runs the command again whenever it ends. It returns nil if either side ended the stream on purpose.
func (l *link) stayConnected(ctx context.Context) error {
	for isOverdue := false; ; {
		err := l.connectOnce(ctx)
		if ctx.Err() != nil || l.HasEnded() {
			return nil //nolint:nilerr // the stream was ended on purpose
		}
		if errors.Is(err, via.ErrRefused) || errors.Is(err, tether.ErrProtocol) || !l.machine.hasAnswered.Load() {
			return l.machine.explain(err)
		}
		patience := l.machine.patience
		if !l.HasConnected() {
			patience = min(patience, firstPatience)
		}
		// There is one attempt after the time has passed, since this machine may have been asleep for all of it.
		silence := l.Silence()
		if silence > patience && isOverdue {
			return l.machine.explain(fmt.Errorf("no connection for %v: %w", patience, err))
		}
		isOverdue = silence > patience
		// Without jitter, all of a host's links would come back at once after an outage.
		if !wake.Sleep(ctx, minReconnectDelay+mathrand.N(min(silence/4, maxReconnectJitter)+1)) {
			return nil
		}
	}
}

// connectOnce carries the stream over one run of the command, and returns why that ended.
func (l *link) connectOnce(ctx context.Context) error {
	// A session that the last attempt may have made has had no call, and ends by itself.
	isNew := !l.HasConnected()
	if isNew {
		l.session = rand.Text()
	}
	run, err := l.machine.run(ctx)
	if err != nil {
		return err
	}
	if err := run.greet(via.Hello{Session: l.session, IsNew: isNew, Patience: l.machine.patience}); err != nil {
		return run.explain(err)
	}
	return run.explain(l.Dial(run))
}

// stop ends the session and the command, and returns the link's failure.
func (l *link) stop() error {
	l.End()
	if l.HasConnected() {
		select {
		case <-l.Ended():
		case <-l.done:
		case <-time.After(endTimeout): // the far side gives up by itself, later
		}
	}
	l.disconnect()
	<-l.done
	return l.failure()
}
