package remote

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync/atomic"
	"time"

	"github.com/sandbox/sandbox/internal/proto/mux"
	"github.com/sandbox/sandbox/internal/proto/via"
	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/provider"
)

// spareTime is how long a session that has had no sandbox is kept for the next use. A start follows its probes at once.
const spareTime = 3 * time.Second

// A machine is the far side, which all its engines share.
type machine struct {
	command  []string
	patience time.Duration
	// invalid, if set, is what is wrong with the options.
	invalid error
	// hasAnswered says that the command has once led to a far side, so that a failure is likely to pass.
	hasAnswered atomic.Bool
	spare       atomic.Pointer[session]
}

// Via implements [provider.Relayed].
func (m *machine) Via() string { return strings.Join(m.command, " ") }

// A session is a stream to one process on the far side, and the calls over it.
type session struct {
	*wire.Client
	link     *link
	outbound *wire.Outbound
}

// open returns a session that has had no sandbox. It must be closed, or given to keep.
func (m *machine) open(ctx context.Context) (*session, error) {
	if m.invalid != nil {
		return nil, m.invalid
	}
	if s := m.spare.Swap(nil); s != nil {
		return s, nil
	}
	s := &session{link: m.openLink(), outbound: new(wire.Outbound)}
	calls, _, err := mux.Connect(ctx, s.link, wire.Version, s.outbound.Handle)
	if err != nil {
		linkErr := s.link.stop()
		return nil, cmp.Or(context.Cause(ctx), linkErr, err)
	}
	s.Client = &wire.Client{Session: calls, Kinds: via.Kinds, Lost: s.whyLost}
	return s, nil
}

// keep leaves a session for the next call of open, or closes it if none comes soon.
func (m *machine) keep(s *session) {
	if s.Session.Err() != nil || !m.spare.CompareAndSwap(nil, s) {
		s.close()
		return
	}
	time.AfterFunc(spareTime, func() {
		if m.spare.CompareAndSwap(s, nil) {
			s.close()
		}
	})
}

// ask makes one call in a session that needs no sandbox.
func (m *machine) ask(ctx context.Context, name string, args, answer any) error {
	s, err := m.open(ctx)
	if err != nil {
		return err
	}
	defer m.keep(s)
	return s.Ask(ctx, name, args, answer)
}

// do makes a call that has no result.
func (s *session) do(ctx context.Context, name string, args any) error {
	return s.Ask(ctx, name, args, &via.None{})
}

// inCall begins a call, and has work do the rest of it.
func (s *session) inCall(ctx context.Context, name string, args any, work func(wire.Call) error) error {
	call, err := s.Begin(ctx, name, args)
	if err != nil {
		return err
	}
	defer call.Close()
	return work(call)
}

// whyLost is the error of a call whose session has ended.
func (s *session) whyLost() error {
	cause := s.Session.Err()
	if errors.Is(cause, io.EOF) || errors.Is(cause, io.ErrUnexpectedEOF) {
		cause = errors.New("the far side has ended the session")
	}
	return fmt.Errorf("%w: %w", provider.ErrDead, cmp.Or(s.link.failure(), cause))
}

// close ends the session on both sides. A sandbox that it still has is stopped, with its files kept.
func (s *session) close() {
	_ = s.link.stop() // whoever made a call has been told of a failure
	s.Session.Close()
}
