package wire

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/fxamacker/cbor/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/proto/mux"
	"github.com/sandbox/sandbox/provider"
)

// A tap keeps what passes in each direction.
type tap struct {
	net.Conn
	sent, received bytes.Buffer
}

func (t *tap) Write(p []byte) (int, error) { return io.MultiWriter(&t.sent, t.Conn).Write(p) }
func (t *tap) Read(p []byte) (int, error)  { return io.TeeReader(t.Conn, &t.received).Read(p) }

func connectToScript(t *testing.T) (*Client, *tap) {
	host, guest := net.Pipe()
	go Serve(guest, scripted{}) //nolint:errcheck // it ends with the pipe
	tapped, outbound := &tap{Conn: host}, new(Outbound)
	outbound.Gateway.Store(&provider.Gateway{Serve: func(
		_ context.Context, _ provider.Destination, accept func() (net.Conn, error),
	) error {
		_, err := accept()
		return err
	}})
	session, _, err := mux.Connect(t.Context(), tapped, Version, outbound.Handle)
	require.NoError(t, err)
	t.Cleanup(session.Close)
	return &Client{Session: session, Lost: session.Err}, tapped
}

// transcribe reads frames as docs/protocol.md gives them.
func (t *tap) transcribe() string {
	notation := must(cbor.DiagOptions{ByteStringText: true}.DiagMode())
	streams := map[uint32]string{}
	for i, data := range [][]byte{t.sent.Bytes(), t.received.Bytes()} {
		_, data, _ = bytes.Cut(data, []byte("sandbox-mux\n"))
		for data = data[16+2:]; len(data) > 0; {
			kind, size, stream := data[0], binary.BigEndian.Uint32(data)&0xffffff, binary.BigEndian.Uint32(data[4:])
			text := fmt.Sprintf("%q", data[8:8+size])
			if kind == 0x81 || kind == 0x83 {
				text = must(notation.Diagnose(data[8 : 8+size]))
			}
			if data = data[8+size+1:]; kind == 3 || kind > 0x80 { // who closes first is a race
				streams[stream] += fmt.Sprintf("%-5s %02x %s\n", []string{"host", "agent"}[i], kind, text)
			}
		}
	}
	var all strings.Builder
	for _, stream := range slices.Sorted(maps.Keys(streams)) {
		all.WriteString(streams[stream] + "\n")
	}
	return all.String()
}

func second[T any](_ T, err error) error { return err }

func follow(ctx context.Context, output provider.Output, err error) error {
	for event := (provider.Event{}); err == nil && event.Exit == nil; {
		event, err = output.Next(ctx)
	}
	return err
}

func makeEveryCall(t *testing.T, c *Client) {
	ctx, p, f := t.Context(), c.Processes(), c.Files("user")
	size, body := provider.WindowSize{Rows: 24, Cols: 80}, func() io.Reader { return strings.NewReader("data") }
	require.ErrorIs(t, c.KillLargest(ctx), provider.ErrNoProcess)
	require.NoError(t, errors.Join(
		second(c.Setup(ctx, Setup{
			Env: map[string]string{"K": "v"}, User: "user", Dir: "/dir", Processes: 9, CPUs: 2,
			Remove: []string{"/mark"}, Restored: true,
		})),
		c.Limit(ctx, provider.Limits{Memory: 1, CPUs: 0.5, Processes: 2, Disk: 3}), second(c.DiskUsage(ctx)),
		second(c.Usage(ctx)),
		c.OpenEgress(ctx, Trust{Authority: []byte("authority"), Roots: []byte("roots")}),
		c.Freeze(ctx), c.PrepareDump(ctx), c.Thaw(ctx, Thaw{Now: 1, Seed: []byte("seed"), Restored: true}),
		c.Mount(ctx, 1, "/at"), c.Copy(ctx, 1, "/at", writeTree),
		c.Chown(ctx, []Owner{{Path: "/file", Mode: 0o644, UID: 6, GID: 7}}),
		c.Walk(ctx, Walk{Dir: "/dir", Skip: []string{"skip"}, FindHoles: true}, discardTree{}),
		c.Changes(ctx, 1, discardTree{}),

		p.Input(ctx, 1, []byte("data")), p.CloseInput(ctx, 1), p.Signal(ctx, 1, provider.SIGTERM), p.Resize(ctx, 1, size),
		p.Forget(ctx, 5), p.Kill(ctx, 1, true), second(p.List(ctx)),

		f.Write(ctx, "/file", body(), 0o644), second(f.Stat(ctx, "/file", true)), second(f.List(ctx, "/dir")),
		f.Mkdir(ctx, "/dir", 0o755),
		f.Rename(ctx, "/from", "/to"), f.Remove(ctx, "/dir", true), f.Chmod(ctx, "/file", 0o600), f.Chown(ctx, "/file", 6, 7),
		f.Symlink(ctx, "target", "/link"), f.Link(ctx, "/file", "/twin"), f.Pack(ctx, "/dir", io.Discard),
		f.Unpack(ctx, "/dir", body()),
		f.(provider.AttributeSetter).SetAttribute(ctx, "/file", "user.name", "value"),
	))
	_, output, err := p.Start(ctx, provider.Command{
		Args: []string{"program"}, Env: map[string]string{"K": "v"}, Dir: "/dir", User: "user", Input: true,
		Terminal: &size, Label: "label", OnRestore: provider.SIGUSR1,
	})
	require.NoError(t, follow(ctx, output, err))
	output, err = p.Attach(ctx, 1, 6)
	require.NoError(t, follow(ctx, output, err))
	// These leave their streams open, for the guest to say all that it has.
	_, _, openErr := f.Open(ctx, "/file", 1)
	_, _, observeErr := c.Observe(ctx)
	require.NoError(t, errors.Join(openErr, observeErr, second(f.Watch(ctx, "/dir", true)), second(c.Dial(ctx, 80))))
}

// Memory snapshots hold agents that speak version 1, so its files must never be changed.
func TestVersion1IsSpokenAsItWasReleased(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, tapped := connectToScript(t)
		makeEveryCall(t, client)
		synctest.Wait()
		assert.Equal(t, string(must(os.ReadFile("testdata/v1/calls.txt"))), tapped.transcribe())
	})
	for line := range strings.Lines(string(must(os.ReadFile("testdata/v1/causes.txt")))) {
		assert.NotEmpty(t, failure{Cause: strings.TrimSpace(line)}.asError(nil).(*remoteError).causes, line) //nolint:errorlint // it is not wrapped
	}
	assert.Equal(t, []provider.SightingKind{0, 1, 2},
		[]provider.SightingKind{provider.Started, provider.Attempted, provider.Missed})
	assert.NoError(t, CheckVersion(1))
}

func TestANewerAgentIsRefused(t *testing.T) {
	assert.ErrorIs(t, CheckVersion(Version+1), errors.ErrUnsupported)
}

func TestAnAgentRefusesWhatALaterHostAsksFor(t *testing.T) {
	client, _ := connectToScript(t)
	for _, later := range []map[string]any{
		{"Op": "teleport"},
		{"Op": "freeze", "Gently": true},
		{"Op": "start", "Command": map[string]any{"Args": []string{"program"}, "Confine": true}},
	} {
		c := plainCall(must(client.Session.Open()))
		require.NoError(t, c.sendValue(t.Context(), later))
		assert.ErrorIs(t, c.recvValue(t.Context(), &none{}), errors.ErrUnsupported, later)
	}
	assert.NoError(t, client.Freeze(t.Context()), "the sandbox lives on")
}

func TestAGuestThatHasAllItsStreamsCanStillBeStoppedAndSaved(t *testing.T) {
	client, _ := connectToScript(t)
	for range mux.MaxStreams {
		must(client.Session.Open())
	}
	ctx := t.Context()
	assert.ErrorIs(t, second(client.Dial(ctx, 80)), provider.ErrLimit)
	assert.NoError(t, errors.Join(client.Processes().Kill(ctx, 1, true), client.Freeze(ctx),
		client.Changes(ctx, 0, discardTree{}), client.Thaw(ctx, Thaw{})))
}
