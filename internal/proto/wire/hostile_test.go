package wire

import (
	"context"
	"errors"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/proto/mux"
	"github.com/sandbox/sandbox/provider"
)

// against returns a client of an agent that answers every call with reply.
func against(t testing.TB, reply func(context.Context, *call)) *Client {
	host, guest := net.Pipe()
	go mux.Serve(guest, Version, func(stream *mux.Stream) { //nolint:errcheck // it ends with the pipe
		c := plainCall(stream)
		var req request
		if c.recvValue(stream.Context(), &req) == nil {
			reply(stream.Context(), c)
		}
	})
	session, _, err := mux.Connect(t.Context(), host, Version, nil)
	require.NoError(t, err)
	t.Cleanup(func() {
		session.Close()
		guest.Close()
	})
	return &Client{Session: session, Lost: session.Err}
}

func forever(send func(context.Context, *call) error) func(context.Context, *call) {
	return func(ctx context.Context, c *call) {
		for send(ctx, c) == nil { //nolint:revive // until the host hangs up
		}
	}
}

func TestANameFromTheAgentStaysInItsDirectory(t *testing.T) {
	for _, name := range []string{"..", ".", "", "a/b", "/etc", "../x"} {
		client := against(t, func(ctx context.Context, c *call) { _ = sendList(ctx, c, []map[string]string{{"Name": name}}) })
		_, err := client.Files("").List(t.Context(), "/")
		assert.ErrorIs(t, err, mux.ErrProtocol, "%q", name)
		assert.Error(t, client.Session.Err(), "the sandbox is lost")
	}
}

func TestAnAnswerCannotBeEndless(t *testing.T) {
	for name, send := range map[string]func(context.Context, *call) error{
		"one value": func(ctx context.Context, c *call) error { return c.send(ctx, kindPart, make([]byte, 32<<10)) },
		"a list": func(ctx context.Context, c *call) error {
			return c.sendValue(ctx, map[string]string{"Name": strings.Repeat("n", 30_000), "Label": strings.Repeat("l", 30_000)})
		},
	} {
		_, err := against(t, forever(send)).Files("").List(t.Context(), "/")
		assert.True(t, errors.Is(err, mux.ErrProtocol) || errors.Is(err, provider.ErrLimit), "%s: %v", name, err)
		_, err = against(t, forever(send)).Processes().List(t.Context())
		assert.True(t, errors.Is(err, mux.ErrProtocol) || errors.Is(err, provider.ErrLimit), "%s: %v", name, err)
	}
}

func TestAnErrorFromTheAgentIsSafeToPrint(t *testing.T) {
	client := against(t, func(ctx context.Context, c *call) {
		c.sendFailure(ctx, errors.Join(provider.ErrDead, errors.New("\x1b[2J"+strings.Repeat("x", 20_000))))
	})
	_, err := client.Files("").Stat(t.Context(), "/", true)
	require.Error(t, err)
	assert.NotContains(t, err.Error(), "\x1b")
	assert.Less(t, len(err.Error()), 4096)
	assert.NotErrorIs(t, err, provider.ErrDead, "only the host says that")
}

func TestAFileThatIsCutShortIsNotWhole(t *testing.T) {
	client := against(t, func(ctx context.Context, c *call) {
		_ = c.sendValue(ctx, none{})
		_ = c.send(ctx, kindData, []byte("a part"))
	})
	r, _, err := client.Files("").Open(t.Context(), "/file", 0)
	require.NoError(t, err)
	_, err = io.ReadAll(r)
	assert.Error(t, err)
}

func FuzzAnswers(f *testing.F) {
	f.Add(byte(kindValue), []byte{0xa0}, byte(kindData), []byte("data"))
	f.Add(byte(kindError), []byte{0xa1, 0x41, 'x', 0x01}, byte(kindValue), []byte{0xf6})
	f.Add(byte(kindPart), []byte{0x9b, 0xff, 0xff, 0xff, 0xff}, byte(kindValue), []byte{0xff, 0xff, 0xff, 0xff})
	f.Fuzz(func(t *testing.T, kind1 byte, data1 []byte, kind2 byte, data2 []byte) {
		client := against(t, func(ctx context.Context, c *call) {
			_ = c.send(ctx, mux.Kind(kind1%8), data1[:min(len(data1), 1024)])
			_ = c.send(ctx, mux.Kind(kind2%8), data2[:min(len(data2), 1024)])
			c.CloseSend()
		})
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		_, _ = client.Files("").List(ctx, "/")
		_ = client.Files("").Pack(ctx, "/", io.Discard)
		if _, output, err := client.Processes().Start(ctx, provider.Command{Args: []string{"x"}}); err == nil {
			_, _ = output.Next(ctx)
		}
		require.NoError(t, ctx.Err(), "a call hung")
	})
}
