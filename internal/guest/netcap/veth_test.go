//go:build linux

package netcap

import (
	"bytes"
	"context"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/proto/stub"
	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

// An echoHost answers each connection with its destination, and then with what it is sent.
type echoHost struct{ wire.Host }

func (echoHost) Connect(_ context.Context, host string, _ int) (wire.HalfCloser, error) {
	near, far := net.Pipe()
	go io.Copy(far, io.MultiReader(strings.NewReader(host), far)) //nolint:errcheck // the test's read would fail
	return pipeEnd{near}, nil
}

type pipeEnd struct{ net.Conn }

func (p pipeEnd) CloseWrite() error { return p.Close() }

func TestACaptureWorksWithoutTUNInAUserNamespace(t *testing.T) {
	const inside = "NETCAP_TEST_INSIDE"
	if os.Getenv(inside) == "" {
		cmd := exec.CommandContext(t.Context(), testenv.Tool(t, "unshare"), "--map-root-user", "--net",
			os.Args[0], "-test.run", t.Name())
		cmd.Env = []string{inside + "=1"}
		output, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", output)
		return
	}
	capture := New(openVeth, echoHost{})
	require.NoError(t, capture.Start())
	defer capture.Stop()
	dialer := net.Dialer{Resolver: &net.Resolver{
		PreferGo: true,
		Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, stub.NameServer+":53")
		},
	}}
	conn, err := dialer.DialContext(t.Context(), "tcp", "mock.test.:80")
	require.NoError(t, err)
	defer conn.Close()
	sent := make([]byte, 8<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(sent)
	go conn.Write(sent) //nolint:errcheck // the read would fail
	want := append([]byte("mock.test"), sent...)
	got := make([]byte, len(want))
	_, err = io.ReadFull(conn, got)
	require.NoError(t, err)
	assert.True(t, bytes.Equal(want, got))
}
