package mux

import (
	"bufio"
	"errors"
	"io"
	"net"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A partsConn is a [PartsWriter] that asks before each such write whether to fail.
type partsConn struct {
	net.Conn
	before func() error
}

func (c partsConn) WriteParts(parts [][]byte) error {
	if err := c.before(); err != nil {
		return err
	}
	_, err := (*net.Buffers)(&parts).WriteTo(c.Conn) // one by one, so that another write could come between
	return err
}

// serveDirectly is like serve, over a partsConn. The channel gets the result of Serve.
func serveDirectly(handle Handler, before func() error) (net.Conn, <-chan error) {
	near, far := net.Pipe()
	ended := make(chan error, 1)
	go func() {
		defer far.Close()
		ended <- Serve(partsConn{far, before}, 7, handle)
	}()
	return near, ended
}

func TestSendersOwnWritesStayInOrderWithTheQueue(t *testing.T) {
	var writes atomic.Int32
	conn, _ := serveDirectly(echo, func() error {
		writes.Add(1)
		return nil
	})
	checkConcurrentEchoes(t, connect(t, conn))
	assert.Positive(t, writes.Load())
}

func TestASessionRestartsWhileSendersWrite(t *testing.T) {
	conn, _ := serveDirectly(func(st *Stream) {
		m, _ := st.Recv(st.Context())
		for err := error(nil); err == nil; {
			err = st.Send(st.Context(), m.Kind, m.Data)
		}
	}, func() error { return nil })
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
	}, func() error { return broken })
	s := connect(t, conn)
	open(t, s)
	assert.ErrorIs(t, <-cause, broken)
	s.Close()
	assert.ErrorIs(t, <-ended, broken)
}
