package gvisor

import (
	"encoding/binary"
	"maps"
	"slices"
	"time"

	"github.com/sandbox/sandbox/provider"
)

// These numbers are from the protocol buffers in gVisor's pkg/sentry/seccheck/points.
const (
	execvePoint, rawCallPoint = 3, 6

	contextField, pathField, argField                        = 1, 2, 3
	threadField, groupField, idsField, dirField, parentField = 2, 4, 7, 8, 10
	effectiveUIDField                                        = 2
)

const (
	// loadTimeout is how long a call of execve has for its program to load, before it is reported as an attempt.
	loadTimeout = 5 * time.Second
	// maxPendingThreads bounds pointReader.calls.
	maxPendingThreads = 4096
)

// A pointReader turns trace points, which are the messages of gVisor's kernel (the sentry), into sightings.
type pointReader struct {
	observe func(provider.Sighting)
	// dropped is the sentry's latest count of the points that it has dropped.
	dropped uint32
	// calls has the pending calls of each thread, and due is when expire next looks through them.
	calls map[uint64]*pendingCalls
	due   time.Time
}

// pendingCalls counts a thread's calls of execve since the thread last started a program.
type pendingCalls struct {
	pid   int
	count int64
	due   time.Time
}

// handlePacket handles one packet from the sentry: a header with its own size, the point's kind and a count of dropped
// points, and then the point.
func (r *pointReader) handlePacket(packet []byte, now time.Time) {
	const headerSize = 8
	if len(packet) < headerSize || int(binary.NativeEndian.Uint16(packet)) > len(packet) {
		r.observe(provider.Sighting{Kind: provider.Missed})
		return
	}
	kind := binary.NativeEndian.Uint16(packet[2:])
	dropped := binary.NativeEndian.Uint32(packet[4:])
	if more := int32(dropped - r.dropped); more > 0 { // threads may send out of order, and the count wraps
		r.dropped = dropped
		r.observe(provider.Sighting{Kind: provider.Missed, Count: int64(more)})
	}
	s, thread := parsePoint(packet[binary.NativeEndian.Uint16(packet):], kind == execvePoint)
	calls := r.calls[thread]
	switch {
	case kind == execvePoint:
		delete(r.calls, thread)
		if calls != nil {
			s.Count = calls.count - 1
		}
		r.observe(s)
	case kind == rawCallPoint && calls != nil:
		calls.count++
	case kind == rawCallPoint:
		if len(r.calls) == maxPendingThreads {
			r.expire(now.Add(loadTimeout))
		}
		r.calls[thread] = &pendingCalls{pid: s.PID, count: 1, due: now.Add(loadTimeout)}
		if len(r.calls) == 1 {
			r.due = now.Add(loadTimeout)
		}
	}
}

// expire reports as attempts the pending calls that are due. It returns when to call expire again, or zero if no call
// is pending.
func (r *pointReader) expire(now time.Time) time.Time {
	if !now.Before(r.due) {
		r.due = now.Add(loadTimeout)
		for _, thread := range slices.Sorted(maps.Keys(r.calls)) {
			if calls := r.calls[thread]; !now.Before(calls.due) {
				delete(r.calls, thread)
				r.observe(provider.Sighting{Kind: provider.Attempted, PID: calls.pid, Count: calls.count})
			}
		}
	}
	if len(r.calls) == 0 {
		return time.Time{}
	}
	return r.due
}

// parsePoint decodes a point, and returns it with the id of its thread. It skips the environment, which may hold
// secrets.
func parsePoint(message []byte, isExecve bool) (s provider.Sighting, thread uint64) {
	for number, value := range fields(message) {
		switch {
		case number == contextField:
			thread = parseContext(value.bytes, &s)
		case number == pathField && isExecve:
			s.Path = string(value.bytes)
		case number == argField && isExecve:
			s.Args = append(s.Args, string(value.bytes))
		}
	}
	return s, thread
}

// parseContext decodes the part of a point that describes the process into s, and returns the id of the thread.
func parseContext(message []byte, s *provider.Sighting) (thread uint64) {
	for number, value := range fields(message) {
		switch number {
		case threadField:
			thread = value.number
		case groupField:
			s.PID = int(value.number)
		case parentField:
			s.Parent = int(value.number)
		case dirField:
			s.Dir = string(value.bytes)
		case idsField:
			s.UID = new(uint32) // a zero is not sent
			for number, value := range fields(value.bytes) {
				if number == effectiveUIDField {
					*s.UID = uint32(value.number)
				}
			}
		}
	}
	return thread
}
