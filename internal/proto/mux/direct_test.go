package mux

import (
	"bufio"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A tryingConn is a [TryWriter] that takes as many bytes as room says.
type tryingConn struct {
	net.Conn
	room func(offered int) (int, error)
}

func (c tryingConn) TryWrite(parts [][]byte) (int, error) {
	data := slices.Concat(parts...)
	n, err := c.room(len(data))
	if n == 0 {
		return 0, err
	}
	return c.Write(data[:n])
}

// serveDirectly is like serve, over a tryingConn. The channel gets the result of Serve.
func serveDirectly(handle Handler, room func(int) (int, error)) (net.Conn, <-chan error) {
	near, far := net.Pipe()
	ended := make(chan error, 1)
	go func() {
		defer far.Close()
		ended <- Serve(tryingConn{far, room}, 7, handle)
	}()
	return near, ended
}

func TestWhatASenderCouldNotWriteFollowsInOrder(t *testing.T) {
	for name, room := range map[string]func(int) int{
		"all":              func(offered int) int { return offered },
		"nothing":          func(int) int { return 0 },
		"part of a header": func(int) int { return headerSize / 2 },
		"no trailer":       func(offered int) int { return offered - 1 },
		"any part":         rand.IntN,
	} {
		t.Run(name, func(t *testing.T) {
			var tries atomic.Int32
			conn, _ := serveDirectly(echo, func(offered int) (int, error) {
				tries.Add(1)
				return room(offered), nil
			})
			checkConcurrentEchoes(t, connect(t, conn))
			assert.Positive(t, tries.Load())
		})
	}
}

func TestASessionRestartsWhileSendersWrite(t *testing.T) {
	conn, _ := serveDirectly(func(st *Stream) {
		m, _ := st.Recv(st.Context())
		for err := error(nil); err == nil; {
			err = st.Send(st.Context(), m.Kind, m.Data)
		}
	}, func(offered int) (int, error) { return rand.IntN(offered + 1), nil })
	for range 20 {
		_, err := greet(bufio.NewReader(conn), conn, 1)
		require.NoError(t, err)
		request := frame{typ: frameMessage, stream: 1, payload: make([]byte, MaxMessage)}
		_, err = conn.Write(request.appendTo(frame{typ: frameOpen, stream: 1}.appendTo(nil)))
		require.NoError(t, err)
		_, err = io.CopyN(io.Discard, conn, MaxMessage*3/2)
		require.NoError(t, err)
	}
	requireEcho(t, connect(t, conn))
}

func TestASendersFailedWriteEndsTheSession(t *testing.T) {
	broken := errors.New("broken")
	cause := make(chan error, 1)
	conn, ended := serveDirectly(func(st *Stream) {
		_ = st.Send(st.Context(), 0, make([]byte, MaxMessage))
		cause <- st.Session().Err()
	}, func(int) (int, error) { return 0, broken })
	s := connect(t, conn)
	open(t, s)
	assert.ErrorIs(t, <-cause, broken)
	s.Close()
	assert.ErrorIs(t, <-ended, broken)
}
