package wire

import (
	"bytes"
	"context"
	"io"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/proto/mux"
	"github.com/sandbox/sandbox/provider"
)

func TestOutputThatHasQueuedUpIsJoinedByStream(t *testing.T) {
	client := against(t, func(ctx context.Context, c *call) {
		_ = c.sendValue(ctx, attached{ID: 1})
		_ = c.sendValue(ctx, position{})
		_, _ = c.sendBytes(ctx, kindData, bytes.Repeat([]byte("o"), maxEvent+mux.MaxMessage+1))
		_, _ = c.sendBytes(ctx, kindStderr, bytes.Repeat([]byte("e"), 2*mux.MaxMessage))
		_ = c.sendValue(ctx, provider.Exit{})
	})
	out, err := client.Processes().Attach(t.Context(), 1, 0)
	require.NoError(t, err)
	defer out.Close()
	<-out.(*output).call.Context().Done() // all has come

	var offset int64
	for _, want := range []provider.Event{
		{Data: bytes.Repeat([]byte("o"), maxEvent)},
		{Data: bytes.Repeat([]byte("o"), mux.MaxMessage+1)},
		{Data: bytes.Repeat([]byte("e"), 2*mux.MaxMessage), Stderr: true},
		{Exit: &provider.Exit{}},
	} {
		want.Offset = offset
		got, err := out.Next(t.Context())
		require.NoError(t, err)
		require.True(t, assert.ObjectsAreEqual(want, got), "%d bytes at %d", len(got.Data), got.Offset)
		offset += int64(len(got.Data))
	}
}

func TestAConnectionGivesAllThatHasComeBeforeItsEnd(t *testing.T) {
	for want, end := range map[error]func(context.Context, *call){
		io.EOF:            func(_ context.Context, c *call) { c.CloseSend() },
		provider.ErrLimit: func(ctx context.Context, c *call) { c.sendFailure(ctx, provider.ErrLimit) },
		mux.ErrProtocol:   func(ctx context.Context, c *call) { _ = c.send(ctx, kindData, nil) },
	} {
		client := against(t, func(ctx context.Context, c *call) {
			_ = c.sendValue(ctx, none{})
			for _, text := range []string{"one", "two", "three"} {
				_ = c.send(ctx, kindData, []byte(text))
			}
			end(ctx, c)
		})
		dialed, err := client.Dial(t.Context(), 80)
		require.NoError(t, err)
		<-dialed.(*conn).call.Context().Done() // all has come

		buf := make([]byte, 8)
		for _, text := range []string{"onetwoth", "ree"} {
			n, err := dialed.Read(buf)
			require.NoError(t, err)
			assert.Equal(t, text, string(buf[:n]))
		}
		_, err = dialed.Read(buf)
		assert.ErrorIs(t, err, want)
		dialed.Close()
	}
}
