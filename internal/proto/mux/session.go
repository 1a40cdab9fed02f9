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
	// MaxStreams is how many streams each side may have open, not counting urgent streams.
	MaxStreams = 4096
	// urgentStreams is the extra room that OpenUrgently has.
	urgentStreams = 2048
	// sendBuffer is the number of queued bytes at which senders start to wait.
	sendBuffer = 256 << 10
	// maxQueued is the number of queued bytes at which the peer is taken to have stopped reading. Only control
	// frames, which never wait, can fill the queue that far.
	maxQueued = 2 << 20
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
	spare  bufferPool
	direct PartsWriter // the connection, if senders may write to it themselves

	// mu guards the fields below, and the state of every stream.
	mu        sync.Mutex
	streams   map[uint32]*Stream
	nextID    uint32    // odd for the side that connects, even for the other
	opened    int       // counts the streams that this side opened
	accepted  int       // counts the streams that the peer opened
	queued    []byte    // encoded frames that wait to be written
	batch     []byte    // those of the latest write; it swaps buffers with queued
	isWriting bool      // the session's writer or a sender is using the connection
	filled    wake.Cond // signals that queued can be written
	drained   wake.Cond // signals that queued has room, or that a write has ended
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
	s.filled.Broadcast()
	s.drained.Broadcast()
	for _, st := range s.streams {
		st.changed.Broadcast()
	}
}

// Open starts a stream. It does not wait for the peer.
func (s *Session) Open() (*Stream, error) { return s.open(MaxStreams) }

// OpenUrgently is like Open, but still works when MaxStreams streams are open.
func (s *Session) OpenUrgently() (*Stream, error) { return s.open(MaxStreams + urgentStreams) }

func (s *Session) open(limit int) (*Stream, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.Err(); err != nil {
		return nil, err
	}
	if s.opened >= limit {
		return nil, ErrTooManyStreams
	}
	for s.streams[s.nextID] != nil { // only after the ids have wrapped
		s.nextID += 2
	}
	st := s.addStreamLocked(s.nextID, &s.opened)
	s.nextID += 2
	s.queueLocked(frame{typ: frameOpen, stream: st.id})
	return st, nil
}

// addStreamLocked registers a new stream, and adds it to *count until the stream is closed.
func (s *Session) addStreamLocked(id uint32, count *int) *Stream {
	st := &Stream{session: s, id: id, count: count, sendCredit: window, recvCredit: window}
	st.ctx, st.cancel = context.WithCancelCause(s.ctx)
	s.streams[id] = st
	*count++
	return st
}

// queueLocked hands a frame to the writer, without waiting.
func (s *Session) queueLocked(f frame) {
	if s.ctx.Err() != nil {
		return
	}
	if len(s.queued) > maxQueued {
		s.failLocked(fmt.Errorf("%w: the peer does not read", ErrProtocol))
		return
	}
	s.queued = f.appendTo(s.queued)
	if !s.isWriting {
		s.filled.Broadcast()
	}
}

// run reads and writes frames until the session ends. After it returns, nothing uses r or w.
func (s *Session) run(r io.Reader, w io.Writer) {
	var writer sync.WaitGroup
	writer.Go(func() { s.writeFrames(w) })
	s.Fail(s.readFrames(r))
	writer.Wait()
}

// writeFrames writes the queue in batches, until the session ends or w fails.
func (s *Session) writeFrames(w io.Writer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for {
		// A sender's own write is waited for even after the end, since the next session may follow on w.
		for s.isWriting || len(s.queued) == 0 && s.ctx.Err() == nil {
			_ = s.filled.Wait(context.Background(), &s.mu) // this context never ends
		}
		if s.ctx.Err() != nil {
			return
		}
		batch := s.takeQueueLocked()
		s.writeLocked(func() error {
			_, err := w.Write(batch)
			return err
		})
	}
}

// takeQueueLocked empties the queue, and returns its frames for the next write.
func (s *Session) takeQueueLocked() []byte {
	s.batch, s.queued = s.queued, s.batch[:0]
	s.drained.Broadcast()
	return s.batch
}

// writeLocked gives write the connection, and unlocks s.mu meanwhile. An error ends the session.
func (s *Session) writeLocked(write func() error) {
	s.isWriting = true
	s.mu.Unlock()
	err := write()
	s.mu.Lock()
	s.isWriting = false
	if err != nil {
		s.failLocked(err)
	}
	s.drained.Broadcast()
	if len(s.queued) > 0 || s.ctx.Err() != nil {
		s.filled.Broadcast()
	}
}

// readFrames dispatches the peer's frames, until the session ends or r fails.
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

// dispatch applies one frame to its stream. An error means that the peer broke the protocol.
func (s *Session) dispatch(f frame) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if f.typ == frameOpen {
		return s.acceptLocked(f.stream)
	}
	if f.typ < frameOpen || f.typ > frameClose && f.typ < frameMessage {
		return fmt.Errorf("a frame of type %d", f.typ)
	}
	st := s.streams[f.stream]
	if st == nil {
		return nil // the peer sent the frame before it saw this side close the stream
	}
	defer st.changed.Broadcast()
	switch f.typ {
	case frameCredit:
		if len(f.payload) != 4 {
			return errors.New("a malformed credit")
		}
		st.sendCredit += int64(binary.BigEndian.Uint32(f.payload))
		if st.sendCredit > window {
			return errors.New("credit for more than was sent")
		}
	case frameEnd:
		st.peerEnded = true
	case frameClose:
		st.cancel(ErrReset)
		s.drained.Broadcast()
	default:
		st.recvCredit -= cost(f.payload)
		if st.recvCredit < 0 || st.peerEnded {
			return errors.New("a message without credit")
		}
		st.inbox = append(st.inbox, Message{Kind: Kind(f.typ &^ frameMessage), Data: f.payload})
	}
	return nil
}

// acceptLocked starts the handler for a stream that the peer has opened.
func (s *Session) acceptLocked(id uint32) error {
	if s.handle == nil || id%2 == s.nextID%2 || s.streams[id] != nil {
		return fmt.Errorf("stream %d may not be opened", id)
	}
	// This allows twice the peer's limit, because a handler may still run after the peer has closed its stream.
	if s.accepted >= 2*MaxStreams {
		s.queueLocked(frame{typ: frameClose, stream: id})
		return nil
	}
	st := s.addStreamLocked(id, &s.accepted)
	go func() {
		defer st.Close()
		s.handle(st)
	}()
	return nil
}
