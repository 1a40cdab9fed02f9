package mux

import "slices"

// A TryWriter is a connection that can write without waiting. On such a connection a sender of much data writes it
// itself, which saves a copy to the queue and a switch to the session's writer.
type TryWriter interface {
	// TryWrite writes as much of parts, in order, as there is room for. That may be nothing.
	TryWrite(parts [][]byte) (int, error)
}

// minDirect is the least data that its sender writes. Less is queued, so that it can share a write with other frames.
const minDirect = 16 << 10

var trailerBytes = []byte{trailer}

// sendLocked writes or queues frames, whose payloads have size bytes in all. It may unlock s.mu for a while.
func (s *Session) sendLocked(frames []frame, size int) {
	if s.direct == nil || size < minDirect || s.isWriting || len(s.queued) > 0 {
		for _, f := range frames {
			s.queueLocked(f)
		}
		return
	}
	headers := make([]byte, 0, len(frames)*headerSize)
	parts := make([][]byte, 0, 3*len(frames))
	for _, f := range frames {
		headers = f.appendHeader(headers)
		parts = append(parts, headers[len(headers)-headerSize:], f.payload, trailerBytes)
	}

	s.isWriting = true
	s.mu.Unlock()
	written, err := s.direct.TryWrite(parts)
	s.mu.Lock()
	s.isWriting = false
	if err != nil {
		s.failLocked(err)
	}
	s.queueFirstLocked(parts, written)
	if len(s.queued) > 0 || s.ctx.Err() != nil {
		s.filled.Broadcast()
	}
}

// queueFirstLocked queues all but the first skip bytes of parts, ahead of the frames that were queued meanwhile.
func (s *Session) queueFirstLocked(parts [][]byte, skip int) {
	later := slices.Clone(s.queued)
	s.queued = s.queued[:0]
	for _, part := range parts {
		skipped := min(skip, len(part))
		skip -= skipped
		s.queued = append(s.queued, part[skipped:]...)
	}
	s.queued = append(s.queued, later...)
}
