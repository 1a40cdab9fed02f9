package mux

import "context"

// A PartsWriter is a connection that can write several buffers at once. If [Serve] is given one, a sender of much data
// writes it itself, which saves a copy to the queue and a switch to the session's writer. No context can end that
// write, so it is only for a peer that is trusted to read.
type PartsWriter interface {
	// WriteParts writes all of parts, in order. It may change the slice, but not the bytes.
	WriteParts(parts [][]byte) error
}

// minDirect is the least data that its sender writes. Less is queued, so that it can share a write with other frames.
const minDirect = 16 << 10

var trailerBytes = []byte{trailer}

// isForDirect reports whether a sender of size bytes should write them itself.
func (s *Session) isForDirect(size int) bool { return s.direct != nil && size >= minDirect }

// awaitTurnLocked lets a sender of size bytes wait for the write in progress, so that it may do the next. It waits only
// once, since other writes could follow for ever.
func (s *Session) awaitTurnLocked(ctx context.Context, size int) {
	if s.isForDirect(size) && s.isWriting && s.ctx.Err() == nil {
		_ = s.drained.Wait(ctx, &s.mu) // the caller looks at ctx next
	}
}

// sendLocked writes or queues frames, whose payloads have size bytes in all. It may unlock s.mu for a while.
func (s *Session) sendLocked(frames []frame, size int) {
	if !s.isForDirect(size) || s.isWriting {
		for _, f := range frames {
			s.queueLocked(f)
		}
		return
	}
	headers := make([]byte, 0, len(frames)*headerSize)
	parts := append(make([][]byte, 0, 1+3*len(frames)), s.takeQueueLocked())
	for _, f := range frames {
		headers = f.appendHeader(headers)
		parts = append(parts, headers[len(headers)-headerSize:], f.payload, trailerBytes)
	}
	s.writeLocked(func() error { return s.direct.WriteParts(parts) })
}
