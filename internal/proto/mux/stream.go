package mux

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"

	"github.com/sandbox/sandbox/internal/sys/wake"
)

// window is the credit that a stream starts with in each direction.
const window = 1 << 20

// cost charges for a message's bookkeeping too, so that empty ones are bounded.
func cost(payload []byte) int64 { return int64(len(payload)) + 64 }

// ErrReset means that the peer closed a stream.
var ErrReset = errors.New("stream closed by the peer")

// A Message is what one Send carries.
type Message struct {
	Kind Kind
	Data []byte
}

// A Stream is an ordered, two-way sequence of messages. It is safe for
// concurrent use, and must be closed.
type Stream struct {
	session *Session
	id      uint32
	count   *int // the session's count that includes this stream
	ctx     context.Context
	cancel  context.CancelCauseFunc

	changed                  wake.Cond
	inbox                    []Message
	taken                    []byte // the last that Recv returned
	sendCredit, recvCredit   int64
	consumed                 int64 // credit that is not yet returned
	ended, peerEnded, closed bool
}

// Session returns the one that the stream belongs to.
func (st *Stream) Session() *Session { return st.session }

// Context ends when either side closes the stream, or the session ends.
func (st *Stream) Context() context.Context { return st.ctx }

// Send queues a copy of data, once the peer has room for it.
func (st *Stream) Send(ctx context.Context, kind Kind, data []byte) error {
	if len(data) > MaxMessage {
		return fmt.Errorf("a message of %d bytes is too long", len(data))
	}
	s := st.session
	s.mu.Lock()
	defer s.mu.Unlock()
	for err := ctx.Err(); ; {
		switch {
		case err != nil:
			return err
		case st.ctx.Err() != nil:
			return context.Cause(st.ctx)
		case st.ended:
			return io.ErrClosedPipe
		case st.sendCredit < cost(data):
			err = st.changed.Wait(ctx, &s.mu)
		case len(s.queued) >= sendBuffer:
			err = s.drained.Wait(ctx, &s.mu)
		default:
			st.sendCredit -= cost(data)
			s.queue(frame{typ: frameMessage | byte(kind), stream: st.id, payload: data})
			return nil
		}
	}
}

// Recv returns the next message, whose data is good until the next call. Those that came
// before the peer closed are still delivered. The error is [io.EOF] only if the peer called CloseSend.
func (st *Stream) Recv(ctx context.Context) (Message, error) {
	s := st.session
	s.mu.Lock()
	defer s.mu.Unlock()
	for err := ctx.Err(); ; err = st.changed.Wait(ctx, &s.mu) {
		switch {
		case err != nil:
			return Message{}, err
		case st.closed:
			return Message{}, net.ErrClosed
		case len(st.inbox) > 0:
			return st.take(), nil
		case st.peerEnded:
			return Message{}, io.EOF
		case st.ctx.Err() != nil:
			return Message{}, notEOF(context.Cause(st.ctx))
		}
	}
}

// notEOF keeps the end of the connection from passing for the end of a stream.
func notEOF(err error) error {
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}

func (st *Stream) take() Message {
	m := st.inbox[0]
	st.inbox[0] = Message{}
	st.session.spare.put(st.taken)
	st.inbox, st.taken = st.inbox[1:], m.Data
	if st.consumed += cost(m.Data); st.consumed >= window/4 {
		credit := binary.BigEndian.AppendUint32(nil, uint32(st.consumed))
		st.session.queue(frame{typ: frameCredit, stream: st.id, payload: credit})
		st.recvCredit += st.consumed
		st.consumed = 0
	}
	return m
}

// CloseSend tells the peer that no more messages follow.
func (st *Stream) CloseSend() {
	s := st.session
	s.mu.Lock()
	defer s.mu.Unlock()
	if !st.ended && st.ctx.Err() == nil {
		s.queue(frame{typ: frameEnd, stream: st.id})
	}
	st.ended = true
	st.changed.Broadcast()
}

// Close ends the stream in both directions. What was sent is still delivered.
func (st *Stream) Close() {
	s := st.session
	s.mu.Lock()
	defer s.mu.Unlock()
	if st.closed {
		return
	}
	if st.ctx.Err() == nil {
		s.queue(frame{typ: frameClose, stream: st.id})
	}
	st.cancel(net.ErrClosed)
	st.closed, st.inbox, st.taken = true, nil, nil
	delete(s.streams, st.id)
	*st.count--
	st.changed.Broadcast()
	s.drained.Broadcast()
}
