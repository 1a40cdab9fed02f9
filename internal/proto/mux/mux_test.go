package mux

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"io"
	"math"
	"math/rand/v2"
	"net"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func echo(st *Stream) {
	for {
		m, err := st.Recv(st.Context())
		if err != nil {
			st.CloseSend()
			return
		}
		if st.Send(st.Context(), m.Kind, m.Data) != nil {
			return
		}
	}
}

func serve(handle Handler) net.Conn {
	near, far := net.Pipe()
	go func() {
		defer far.Close()
		_ = Serve(far, 7, handle)
	}()
	return near
}

func connect(t *testing.T, conn net.Conn) *Session {
	t.Helper()
	s, version, err := Connect(t.Context(), conn, 1, nil)
	require.NoError(t, err)
	require.EqualValues(t, 7, version)
	t.Cleanup(s.Close)
	return s
}

func open(t *testing.T, s *Session) *Stream {
	t.Helper()
	st, err := s.Open()
	require.NoError(t, err)
	return st
}

func requireEcho(t *testing.T, s *Session) {
	t.Helper()
	st := open(t, s)
	defer st.Close()
	require.NoError(t, st.Send(t.Context(), 3, []byte("ping")))
	m, err := st.Recv(t.Context())
	require.NoError(t, err)
	require.Equal(t, Message{Kind: 3, Data: []byte("ping")}, m)
}

func TestConcurrentStreamsKeepTheirBytes(t *testing.T) {
	checkConcurrentEchoes(t, connect(t, serve(echo)))
}

// checkConcurrentEchoes sends random bytes on several streams at once, and expects them back.
func checkConcurrentEchoes(t *testing.T, s *Session) {
	var wg sync.WaitGroup
	for seed := range byte(8) {
		st := open(t, s)
		random := rand.NewChaCha8([32]byte{seed})
		want := make([]byte, 3*window)
		_, _ = random.Read(want)
		wg.Go(func() {
			for rest := want; len(rest) > 0; {
				n, err := st.SendSome(t.Context(), 0, rest[:min(len(rest), rand.New(random).IntN(3*MaxMessage))])
				if !assert.NoError(t, err) {
					break
				}
				rest = rest[n:]
			}
			st.CloseSend()
		})
		wg.Go(func() {
			defer st.Close()
			var got []byte
			m, err := st.Recv(t.Context())
			for ; err == nil; m, err = st.Recv(t.Context()) {
				got = append(got, m.Data...)
			}
			assert.ErrorIs(t, err, io.EOF)
			assert.True(t, bytes.Equal(want, got))
		})
	}
	wg.Wait()
}

func TestAStalledStreamBlocksOnlyItself(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := connect(t, serve(echo))
		stalled := open(t, s)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		sent := 0
		for stalled.Send(ctx, 0, make([]byte, 1024)) == nil {
			sent += 1024
		}
		assert.LessOrEqual(t, sent, 2*window)
		requireEcho(t, s)
	})
}

func TestCloseDeliversWhatWasSentAndIsNotAnEOF(t *testing.T) {
	s := connect(t, serve(func(st *Stream) { _ = st.Send(st.Context(), 1, []byte("last")) }))
	st := open(t, s)
	<-st.Context().Done()
	m, err := st.Recv(t.Context())
	require.NoError(t, err)
	assert.Equal(t, "last", string(m.Data))
	_, err = st.Recv(t.Context())
	require.ErrorIs(t, err, ErrReset)
	require.ErrorIs(t, st.Send(t.Context(), 0, nil), ErrReset)
}

func TestStreamsAreLimited(t *testing.T) {
	s := connect(t, serve(echo))
	var last *Stream
	for range MaxStreams {
		last = open(t, s)
	}
	_, err := s.Open()
	require.ErrorIs(t, err, ErrTooManyStreams)
	last.Close()
	requireEcho(t, s)
}

func TestASessionRestartsFromAnyPointOfAFrame(t *testing.T) {
	pending := frame{typ: frameMessage, stream: 1, payload: bytes.Repeat([]byte{1}, MaxMessage)}.appendTo(nil)
	for _, cut := range []int{0, 1, 2, 3, 4, 7, 8, 9, 4000, len(pending) - 2, len(pending) - 1} {
		damaged := make(chan bool, 1)
		conn := serve(func(st *Stream) {
			m, err := st.Recv(st.Context())
			if string(m.Data) == "ping" {
				_ = st.Send(st.Context(), m.Kind, m.Data)
				return
			}
			damaged <- err == nil
		})
		_, err := greet(bufio.NewReader(conn), conn, 1)
		require.NoError(t, err)
		_, err = conn.Write(append(frame{typ: frameOpen, stream: 1}.appendTo(nil), pending[:cut]...))
		require.NoError(t, err)

		requireEcho(t, connect(t, conn))
		assert.False(t, <-damaged, "a frame cut at %d was delivered", cut)
	}
}

func TestASessionRestartsPastStaleOutput(t *testing.T) {
	conn := serve(echo)
	_, err := greet(bufio.NewReader(conn), conn, 1)
	require.NoError(t, err)
	stale := frame{typ: frameOpen, stream: 1}.appendTo(nil)
	stale = frame{typ: frameMessage, stream: 1, payload: bytes.Repeat([]byte(greeting), 1000)}.appendTo(stale)
	_, err = conn.Write(stale)
	require.NoError(t, err)
	_, err = io.ReadFull(conn, make([]byte, 5))
	require.NoError(t, err)

	requireEcho(t, connect(t, conn))
}

// scriptedPeer shakes hands, waits for a stream to open, and sends script.
func scriptedPeer(script []byte) net.Conn {
	near, far := net.Pipe()
	go func() {
		defer far.Close()
		r := bufio.NewReader(far)
		_ = skipPast(r, []byte(greeting), math.MaxInt)
		var hello [nonceSize + 2]byte
		_, _ = io.ReadFull(r, hello[:])
		_, _ = far.Write(binary.BigEndian.AppendUint16(append([]byte(greeting), hello[:nonceSize]...), 7))
		_, _ = readFrame(r, new(bufferPool))
		_, _ = far.Write(script)
	}()
	return near
}

func TestAPeerThatBreaksTheRulesEndsTheSession(t *testing.T) {
	message := frame{typ: frameMessage, stream: 1}.appendTo(nil)
	for name, script := range map[string][]byte{
		"oversized frame":   {frameMessage, 0xFF, 0, 0, 0, 0, 0, 1},
		"unknown type":      frame{typ: 9, stream: 5}.appendTo(nil),
		"no trailer":        append(bytes.Clone(message[:headerSize]), 1),
		"opens a stream":    frame{typ: frameOpen, stream: 2}.appendTo(nil),
		"endless empties":   bytes.Repeat(message, window),
		"short credit":      frame{typ: frameCredit, stream: 1, payload: []byte{1}}.appendTo(nil),
		"invented credit":   frame{typ: frameCredit, stream: 1, payload: []byte{0, 0, 0, 1}}.appendTo(nil),
		"message after end": append(frame{typ: frameEnd, stream: 1}.appendTo(nil), message...),
	} {
		t.Run(name, func(t *testing.T) {
			s := connect(t, scriptedPeer(script))
			open(t, s)
			<-s.Done()
			assert.ErrorIs(t, s.Err(), ErrProtocol)
		})
	}
}

func TestALostConnectionIsNotAnEOF(t *testing.T) {
	s := connect(t, scriptedPeer(nil))
	_, err := open(t, s).Recv(t.Context())
	assert.ErrorIs(t, err, io.ErrUnexpectedEOF)
}

func TestConnectGivesUp(t *testing.T) {
	t.Run("on silence", func(t *testing.T) {
		near, far := net.Pipe()
		defer far.Close()
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		_, _, err := Connect(ctx, near, 1, nil)
		assert.ErrorIs(t, err, context.DeadlineExceeded)
	})
	t.Run("on endless noise", func(t *testing.T) {
		near, far := net.Pipe()
		go func() { _, _ = io.Copy(far, rand.NewChaCha8([32]byte{})) }()
		_, _, err := Connect(t.Context(), near, 1, nil)
		assert.ErrorIs(t, err, ErrProtocol)
	})
}

func FuzzSession(f *testing.F) {
	f.Add(frame{typ: frameMessage, stream: 1, payload: []byte("x")}.appendTo(nil))
	f.Add(frame{typ: frameCredit, stream: 1, payload: []byte{0, 0, 0, 0}}.appendTo(nil))
	f.Fuzz(func(t *testing.T, script []byte) {
		s := connect(t, scriptedPeer(script))
		st := open(t, s)
		<-s.Done()
		received := 0
		for m, err := st.Recv(t.Context()); err == nil; m, err = st.Recv(t.Context()) {
			received += len(m.Data)
		}
		assert.LessOrEqual(t, received, min(len(script), window))
	})
}
