package gvisor

import (
	"encoding/binary"
	"iter"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/encoding/protowire"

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
	// confirmTime is how long a call has for its program to load.
	confirmTime    = 5 * time.Second
	maxUnconfirmed = 4096
)

// A pointReader turns the sentry's points into sightings.
type pointReader struct {
	observe func(provider.Sighting)
	dropped uint32
	// calls are by thread, and due is when the first of them expires.
	calls map[uint64]*unconfirmed
	due   time.Time
}

// unconfirmed is a thread's calls of execve since it last started a program.
type unconfirmed struct {
	pid   int
	count int64
	due   time.Time
}

func (r *pointReader) take(packet []byte, now time.Time) {
	const headerSize = 8
	if len(packet) < headerSize || int(binary.NativeEndian.Uint16(packet)) > len(packet) {
		r.observe(provider.Sighting{Kind: provider.Missed})
		return
	}
	kind, dropped := binary.NativeEndian.Uint16(packet[2:]), binary.NativeEndian.Uint32(packet[4:])
	if more := int32(dropped - r.dropped); more > 0 { // threads may send out of order, and the count wraps
		r.dropped = dropped
		r.observe(provider.Sighting{Kind: provider.Missed, Count: int64(more)})
	}
	s, thread := parsePoint(packet[binary.NativeEndian.Uint16(packet):], kind == execvePoint)
	switch calls := r.calls[thread]; {
	case kind == execvePoint:
		if delete(r.calls, thread); calls != nil {
			s.Count = calls.count - 1
		}
		r.observe(s)
	case kind == rawCallPoint && calls != nil:
		calls.count++
	case kind == rawCallPoint:
		if len(r.calls) == maxUnconfirmed {
			r.expire(now.Add(confirmTime))
		}
		if r.calls[thread] = (&unconfirmed{s.PID, 1, now.Add(confirmTime)}); len(r.calls) == 1 {
			r.due = now.Add(confirmTime)
		}
	}
}

// expire reports the calls that are due, and returns when to call it again, or zero.
func (r *pointReader) expire(now time.Time) time.Time {
	if !now.Before(r.due) {
		r.due = now.Add(confirmTime)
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

// parsePoint passes over the environment, which may hold secrets.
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

type fieldValue struct {
	number uint64
	bytes  []byte
}

// fields ends at the first that is malformed.
func fields(message []byte) iter.Seq2[protowire.Number, fieldValue] {
	return func(yield func(protowire.Number, fieldValue) bool) {
		for len(message) > 0 {
			number, kind, size := protowire.ConsumeField(message)
			if size < 0 {
				return
			}
			_, _, tagSize := protowire.ConsumeTag(message)
			var value fieldValue
			switch kind {
			case protowire.VarintType:
				value.number, _ = protowire.ConsumeVarint(message[tagSize:])
			case protowire.BytesType:
				value.bytes, _ = protowire.ConsumeBytes(message[tagSize:])
			}
			if message = message[size:]; !yield(number, value) {
				return
			}
		}
	}
}
