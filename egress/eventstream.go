package egress

import (
	"encoding/binary"
	"encoding/json"
)

const (
	eventStreamType = "application/vnd.amazon.eventstream"
	// A frame is a prelude, headers, a payload and a checksum. The prelude holds the length of the frame, the length of
	// the headers and a checksum of its own, in four bytes each.
	preludeBytes, checksumBytes = 12, 4
	// maxFrameBytes is the most that is kept of a frame. Bedrock's counts come in small frames.
	maxFrameBytes = 64 << 10
)

// An eventStream takes Bedrock's binary stream apart as it is written, and passes the JSON in it to a scanner.
// It leaves the checksums to the client.
type eventStream struct {
	scanner *usageScanner
	// frame is the start of the current frame, and unread the length of the rest once the prelude is complete.
	frame  []byte
	unread int64
}

func (e *eventStream) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0; {
		if len(e.frame) < preludeBytes {
			rest = e.continuePrelude(rest)
		} else {
			rest = e.continueFrame(rest)
		}
	}
	return len(p), nil
}

func (e *eventStream) continuePrelude(p []byte) (rest []byte) {
	n := min(len(p), preludeBytes-len(e.frame))
	e.frame = append(e.frame, p[:n]...)
	if len(e.frame) == preludeBytes {
		e.unread = max(0, int64(binary.BigEndian.Uint32(e.frame))-preludeBytes)
	}
	return p[n:]
}

func (e *eventStream) continueFrame(p []byte) (rest []byte) {
	n := int(min(int64(len(p)), e.unread))
	e.frame = append(e.frame, p[:min(n, maxFrameBytes-len(e.frame))]...)
	e.unread -= int64(n)
	if e.unread == 0 {
		e.scan(payloadOf(e.frame))
		e.frame = e.frame[:0]
	}
	return p[n:]
}

// payloadOf returns the payload of a frame, or nil if the frame is malformed or was not kept whole.
func payloadOf(frame []byte) []byte {
	length := int64(binary.BigEndian.Uint32(frame))
	start := preludeBytes + int64(binary.BigEndian.Uint32(frame[4:]))
	end := length - checksumBytes
	if length != int64(len(frame)) || start > end {
		return nil
	}
	return frame[start:end]
}

// scan passes on a payload of converse-stream, or the model's own event from one of invoke-with-response-stream.
func (e *eventStream) scan(payload []byte) {
	var chunk struct {
		Bytes []byte `json:"bytes"`
	}
	if json.Unmarshal(payload, &chunk) != nil {
		return
	}
	if chunk.Bytes != nil {
		payload = chunk.Bytes
	}
	e.scanner.isStream = true
	_, _ = e.scanner.Write(payload) // it never fails
}
