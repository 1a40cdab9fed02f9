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

// cost returns the credit that a message uses. It includes some overhead, so that empty messages are bounded too.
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

	// session.mu guards the fields below.
	changed    wake.Cond
	inbox      []Message
	taken      []byte // the data that Recv returned last, which the next call recycles
	sendCredit int64  // what this side may still send
	recvCredit int64  // what the peer may still send
	consumed   int64  // credit for messages that have been read, which the peer has yet to get back
	ended      bool   // CloseSend has been called
	peerEnded  bool   // the peer has called CloseSend
	closed     bool   // Close has been called
}

// Session returns the session that the stream belongs to.
func (st *Stream) Session() *Session { return st.session }

// Context ends when either side closes the stream, or the session ends.
func (st *Stream) Context() context.Context { return st.ctx }

// Send sends data as one message, once the peer has room for it. It does not keep data.
func (st *Stream) Send(ctx context.Context, kind Kind, data []byte) error {
	if len(data) > MaxMessage {
		return fmt.Errorf("a message of %d bytes is too long", len(data))
	}
	_, err := st.SendSome(ctx, kind, data)
	return err
}

// SendSome is like Send for data of any length, which it cuts into messages. It waits until the first can be sent,
// sends with it those that can follow at once, and returns how many bytes that was.
func (st *Stream) SendSome(ctx context.Context, kind Kind, data []byte) (sent int, _ error) {
	s := st.session
	s.mu.Lock()
	defer s.mu.Unlock()
	s.awaitTurnLocked(ctx, len(data))
	payload := firstMessage(data)
	if err := st.awaitRoomLocked(ctx, cost(payload)); err != nil {
		return 0, err
	}
	frames := make([]frame, 0, sendBuffer/MaxMessage)
	for {
		st.sendCredit -= cost(payload)
		frames = append(frames, frame{typ: frameMessage | byte(kind), stream: st.id, payload: payload})
		sent += len(payload)
		payload = firstMessage(data[sent:])
		if len(payload) == 0 || st.sendCredit < cost(payload) || len(s.queued)+sent >= sendBuffer {
			s.sendLocked(frames, sent)
			return sent, nil
		}
	}
}

func firstMessage(data []byte) []byte { return data[:min(len(data), MaxMessage)] }

// awaitRoomLocked waits until the stream has so much credit, and the session's queue has room.
func (st *Stream) awaitRoomLocked(ctx context.Context, credit int64) error {
	s := st.session
	err := ctx.Err()
	for {
		switch {
		case err != nil:
			return err
		case st.ctx.Err() != nil:
			return context.Cause(st.ctx)
		case st.ended:
			return io.ErrClosedPipe
		case st.sendCredit < credit:
			err = st.changed.Wait(ctx, &s.mu)
		case len(s.queued) >= sendBuffer:
			err = s.drained.Wait(ctx, &s.mu)
		default:
			return nil
		}
	}
}

// HasNext reports whether the next message has come, is of the given kind, and is not empty.
func (st *Stream) HasNext(kind Kind) bool {
	st.session.mu.Lock()
	defer st.session.mu.Unlock()
	return len(st.inbox) > 0 && st.inbox[0].Kind == kind && len(st.inbox[0].Data) > 0
}

// Recv returns the next message, whose data is valid until the next call. Messages that came before the peer closed
// the stream are still delivered. The error is [io.EOF] only if the peer called CloseSend.
func (st *Stream) Recv(ctx context.Context) (Message, error) {
	s := st.session
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := ctx.Err(); err != nil {
		return Message{}, err
	}
	for {
		switch {
		case st.closed:
			return Message{}, net.ErrClosed
		case len(st.inbox) > 0:
			return st.takeLocked(), nil
		case st.peerEnded:
			return Message{}, io.EOF
		case st.ctx.Err() != nil:
			return Message{}, notEOF(context.Cause(st.ctx))
		}
		if err := st.changed.Wait(ctx, &s.mu); err != nil {
			return Message{}, err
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

// takeLocked removes the first message from the inbox. It returns credit to the peer a quarter of a window at a time.
func (st *Stream) takeLocked() Message {
	m := st.inbox[0]
	st.inbox[0] = Message{}
	st.inbox = st.inbox[1:]
	st.session.spare.put(st.taken)
	st.taken = m.Data
	st.consumed += cost(m.Data)
	if st.consumed >= window/4 {
		credit := binary.BigEndian.AppendUint32(nil, uint32(st.consumed))
		st.session.queueLocked(frame{typ: frameCredit, stream: st.id, payload: credit})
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
		s.queueLocked(frame{typ: frameEnd, stream: st.id})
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
		s.queueLocked(frame{typ: frameClose, stream: st.id})
	}
	st.cancel(net.ErrClosed)
	st.closed = true
	st.inbox = nil
	st.taken = nil
	delete(s.streams, st.id)
	*st.count--
	st.changed.Broadcast()
	s.drained.Broadcast()
}
