package mux

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
)

const (
	greeting  = "sandbox-mux\n"
	nonceSize = 16
	// fillerSize completes the longest frame that the peer may be in the middle
	// of, and then makes a header that it must reject.
	fillerSize = MaxMessage + 1 + 2*headerSize
	// maxStale bounds what an earlier session may still have in flight.
	maxStale = 8 << 20
	// readAhead is the most that [Serve] reads at once. In a guest a system call can cost more than copying a frame.
	readAhead = 4 * (headerSize + MaxMessage + 1)
)

// Connect starts a session on conn and returns the peer's version. Any session that the peer was in ends first.
// conn is closed when the session ends, or if Connect fails.
func Connect(ctx context.Context, conn io.ReadWriteCloser, version uint16, handle Handler) (*Session, uint16, error) {
	stop := context.AfterFunc(ctx, func() { conn.Close() })
	r := bufio.NewReader(conn)
	peerVersion, err := greet(r, conn, version)
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		conn.Close()
		return nil, 0, err
	}
	s := newSession(1, handle)
	context.AfterFunc(s.ctx, func() { conn.Close() })
	go s.run(r, conn)
	return s, peerVersion, nil
}

// greet is the connecting side of the handshake. It sends filler, the greeting, a nonce and its version. The peer
// echoes the greeting and the nonce, which marks where the output of an earlier session ends.
func greet(r *bufio.Reader, conn io.WriteCloser, version uint16) (uint16, error) {
	mark := append([]byte(greeting), make([]byte, nonceSize)...)
	rand.Read(mark[len(greeting):])
	hello := append(bytes.Repeat([]byte{filler}, fillerSize), mark...)

	// The write runs beside the read, since the peer may not read until its own stale output has been taken.
	written := make(chan error, 1)
	go func() {
		_, err := conn.Write(binary.BigEndian.AppendUint16(hello, version))
		written <- err
	}()
	peerVersion, err := readAnswer(r, mark)
	if err != nil {
		conn.Close()
		<-written // the read's error says more than the write's
		return 0, err
	}
	return peerVersion, <-written
}

// readAnswer skips stale output up to mark, and returns the version that follows.
func readAnswer(r *bufio.Reader, mark []byte) (uint16, error) {
	if err := skipPast(r, mark, maxStale); err != nil {
		return 0, err
	}
	var version uint16
	err := binary.Read(r, binary.BigEndian, &version)
	return version, err
}

// Serve answers one session after another on conn, until conn fails. A new handshake looks like a protocol violation
// to the running session, so after a violation Serve waits for the next greeting.
func Serve(conn io.ReadWriter, version uint16, handle Handler) error {
	r := bufio.NewReaderSize(conn, readAhead)
	for {
		if err := skipPast(r, []byte(greeting), math.MaxInt); err != nil {
			return err
		}
		var hello [nonceSize + 2]byte
		if _, err := io.ReadFull(r, hello[:]); err != nil {
			return err
		}
		answer := append([]byte(greeting), hello[:nonceSize]...)
		if _, err := conn.Write(binary.BigEndian.AppendUint16(answer, version)); err != nil {
			return err
		}
		s := newSession(2, handle)
		s.direct, _ = conn.(PartsWriter)
		s.run(r, conn)
		if err := s.Err(); !errors.Is(err, ErrProtocol) {
			return err
		}
	}
}

// skipPast consumes r up to the end of mark, which must come within limit bytes.
func skipPast(r *bufio.Reader, mark []byte, limit int) error {
	for skipped := 0; skipped <= limit; {
		seen, err := r.Peek(max(len(mark), r.Buffered()))
		if err != nil {
			return err
		}
		if i := bytes.Index(seen, mark); i >= 0 {
			_, err := r.Discard(i + len(mark))
			return err
		}
		n, _ := r.Discard(len(seen) - len(mark) + 1)
		skipped += n
	}
	return fmt.Errorf("%w: no greeting in %d bytes", ErrProtocol, limit)
}
