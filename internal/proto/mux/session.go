package mux

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"

	"github.com/sandbox/sandbox/internal/sys/wake"
)

const (
	// MaxStreams is how many streams each side may have open, but for urgent ones.
	MaxStreams    = 4096
	urgentStreams = 2048
	// Senders wait while sendBuffer bytes are queued. Control frames never
	// wait, so a peer that lets maxQueued bytes pile up has stopped reading.
	sendBuffer = 256 << 10
	maxQueued  = 2 << 20
)

// ErrTooManyStreams is returned by Open past [MaxStreams].
var ErrTooManyStreams = errors.New("too many streams")

// A Handler serves a stream that the peer opened, which is closed on return.
// With a nil Handler the peer may open none.
type Handler func(*Stream)

// A Session is one end of a connection.
type Session struct {
	handle Handler
	ctx    context.Context
	cancel context.CancelCauseFunc
	spare  buffers

	mu       sync.Mutex // guards the streams' state too
	streams  map[uint32]*Stream
	nextID   uint32 // odd for the side that connects, even for the other
	opened   int
	accepted int
	queued   []byte
	filled   wake.Cond // queued is no longer empty
	drained  wake.Cond // queued has room
}

func newSession(firstID uint32, handle Handler) *Session {
	s := &Session{handle: handle, streams: map[uint32]*Stream{}, nextID: firstID}
	s.ctx, s.cancel = context.WithCancelCause(context.Background())
	return s
}

// Done is closed when the session has ended.
func (s *Session) Done() <-chan struct{} { return s.ctx.Done() }

// Err says why the session ended, or is nil.
func (s *Session) Err() error { return context.Cause(s.ctx) }

// Close ends the session and its streams.
func (s *Session) Close() { s.Fail(net.ErrClosed) }

// Fail ends the session with the given cause.
func (s *Session) Fail(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failLocked(cause)
}

func (s *Session) failLocked(cause error) {
	s.cancel(cause)
	s.drained.Broadcast()
	for _, st := range s.streams {
		st.changed.Broadcast()
	}
}

// Open starts a stream. It does not wait for the peer.
func (s *Session) Open() (*Stream, error) { return s.open(MaxStreams) }

// OpenUrgently is Open with room that Open leaves free.
func (s *Session) OpenUrgently() (*Stream, error) { return s.open(MaxStreams + urgentStreams) }

func (s *Session) open(most int) (*Stream, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.Err(); err != nil {
		return nil, err
	}
	if s.opened >= most {
		return nil, ErrTooManyStreams
	}
	for s.streams[s.nextID] != nil { // only after the ids have wrapped
		s.nextID += 2
	}
	st := s.addStream(s.nextID, &s.opened)
	s.nextID += 2
	s.queue(frame{typ: frameOpen, stream: st.id})
	return st, nil
}

func (s *Session) addStream(id uint32, count *int) *Stream {
	st := &Stream{session: s, id: id, count: count, sendCredit: window, recvCredit: window}
	st.ctx, st.cancel = context.WithCancelCause(s.ctx)
	s.streams[id] = st
	*count++
	return st
}

func (s *Session) queue(f frame) {
	if s.ctx.Err() != nil {
		return
	}
	if len(s.queued) > maxQueued {
		s.failLocked(fmt.Errorf("%w: the peer does not read", ErrProtocol))
		return
	}
	s.queued = f.appendTo(s.queued)
	s.filled.Broadcast()
}

// run moves frames until the session ends, and then uses neither r nor w.
func (s *Session) run(r io.Reader, w io.Writer) {
	var writer sync.WaitGroup
	writer.Go(func() { s.Fail(s.writeFrames(w)) })
	s.Fail(s.readFrames(r))
	writer.Wait()
}

func (s *Session) writeFrames(w io.Writer) error {
	var batch []byte
	for {
		s.mu.Lock()
		for len(s.queued) == 0 && s.ctx.Err() == nil {
			_ = s.filled.Wait(s.ctx, &s.mu) // checked below
		}
		batch, s.queued = s.queued, batch[:0]
		s.drained.Broadcast()
		s.mu.Unlock()
		if err := s.Err(); err != nil {
			return err
		}
		if _, err := w.Write(batch); err != nil {
			return err
		}
	}
}

func (s *Session) readFrames(r io.Reader) error {
	for s.ctx.Err() == nil {
		f, err := readFrame(r, &s.spare)
		if err != nil {
			return err
		}
		if err := s.dispatch(f); err != nil {
			return fmt.Errorf("%w: %w", ErrProtocol, err)
		}
	}
	return s.Err()
}

func (s *Session) dispatch(f frame) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if f.typ == frameOpen {
		return s.accept(f.stream)
	}
	if f.typ < frameOpen || f.typ > frameClose && f.typ < frameMessage {
		return fmt.Errorf("a frame of type %d", f.typ)
	}
	st := s.streams[f.stream]
	if st == nil {
		return nil // it crossed our close
	}
	defer st.changed.Broadcast()
	switch f.typ {
	case frameCredit:
		if len(f.payload) != 4 {
			return errors.New("a malformed credit")
		}
		credit := int64(binary.BigEndian.Uint32(f.payload))
		if st.sendCredit += credit; st.sendCredit > window {
			return errors.New("credit for more than was sent")
		}
	case frameEnd:
		st.peerEnded = true
	case frameClose:
		st.cancel(ErrReset)
		s.drained.Broadcast()
	default:
		if st.recvCredit -= cost(f.payload); st.recvCredit < 0 || st.peerEnded {
			return errors.New("a message without credit")
		}
		st.inbox = append(st.inbox, Message{Kind: Kind(f.typ &^ frameMessage), Data: f.payload})
	}
	return nil
}

func (s *Session) accept(id uint32) error {
	if s.handle == nil || id%2 == s.nextID%2 || s.streams[id] != nil {
		return fmt.Errorf("stream %d may not be opened", id)
	}
	// Twice the limit, because a handler may outlast the peer's close.
	if s.accepted >= 2*MaxStreams {
		s.queue(frame{typ: frameClose, stream: id})
		return nil
	}
	st := s.addStream(id, &s.accepted)
	go func() {
		defer st.Close()
		s.handle(st)
	}()
	return nil
}
