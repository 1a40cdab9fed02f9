package providertest

import (
	"bytes"
	"context"
	"io"
	"os"
	"syscall"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/provider"
)

var portCases = []testCase{
	newCase("Dial", dial, provider.Ports),
	newCase("AClosedPort", closedPort, provider.Ports),
}

// dial checks a connection to a guest's port: deadlines, a large transfer and a half close.
func dial(e *env) {
	b := e.createDefault()
	_, err := b.Start(e.ctx, guest("serve", "localhost:80"))
	require.NoError(e, err)
	require.NoError(e, b.WaitForPort(e.ctx, 80))
	conn, err := b.Dial(e.ctx, 80)
	require.NoError(e, err)
	defer conn.Close()

	require.NoError(e, conn.SetReadDeadline(time.Now().Add(10*time.Millisecond)))
	_, err = conn.Read(make([]byte, 1))
	require.ErrorIs(e, err, os.ErrDeadlineExceeded)
	require.NoError(e, conn.SetDeadline(time.Now().Add(maxWait)))

	sent := bytes.Repeat([]byte("0123456789"), 400_000)
	go func() {
		_, err := conn.Write(sent)
		assert.NoError(e, err)
		assert.NoError(e, conn.(interface{ CloseWrite() error }).CloseWrite())
	}()
	received, err := io.ReadAll(conn)
	require.NoError(e, err)
	assert.True(e, string(sent)+"bye" == string(received), "%d bytes came back", len(received))

	_, err = e.createDefault().Dial(e.ctx, 80)
	assert.ErrorIs(e, err, syscall.ECONNREFUSED, "each sandbox has its own ports")
}

// closedPort checks that WaitForPort waits until its context ends.
func closedPort(e *env) {
	ctx, cancel := context.WithTimeout(e.ctx, 100*time.Millisecond)
	defer cancel()
	assert.ErrorIs(e, e.createDefault().WaitForPort(ctx, 81), context.DeadlineExceeded)
}
