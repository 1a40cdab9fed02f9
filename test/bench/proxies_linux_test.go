package bench

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/internal/testutil/webtest"
)

// Each proxy takes CONNECT on loopback, and leads to a mock there.
const (
	mockHost    = "localhost"
	dummySecret = "dummy-real-value"
)

func listen(b *testing.B) *net.TCPListener {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(b, err)
	b.Cleanup(func() { listener.Close() })
	return listener
}

func portOf(address string) string {
	_, port, _ := net.SplitHostPort(address)
	return port
}

// startGateway serves a gateway as a CONNECT proxy, like its peers, so that one client serves for all of them.
func startGateway(b *testing.B, policy egress.Policy) (_ *egress.Gateway, address string) {
	gateway, err := egress.New(policy, egress.Options{})
	require.NoError(b, err)
	b.Cleanup(func() { gateway.Close() })
	serve := func(conn net.Conn) {
		defer conn.Close()
		request, err := http.ReadRequest(bufio.NewReader(conn))
		if err != nil {
			return
		}
		target := egress.Destination{Host: request.URL.Hostname()}
		_, _ = fmt.Sscan(request.URL.Port(), &target.Port)                         // the gateway refuses zero
		_ = gateway.Serve(context.Background(), target, func() (net.Conn, error) { // the client sees a failure
			_, err := io.WriteString(conn, "HTTP/1.1 200 OK\r\n\r\n")
			return conn, err
		})
	}
	listener := listen(b)
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go serve(conn)
		}
	}()
	return gateway, listener.Addr().String()
}

// startPeer runs a program, given a free port, and waits until it listens there.
func startPeer(b *testing.B, program string, args func(port string) []string) (address string) {
	free := listen(b)
	address = free.Addr().String()
	free.Close()
	cmd := exec.CommandContext(b.Context(), program, args(portOf(address))...)
	cmd.Env = []string{"HOME=" + b.TempDir()}
	require.NoError(b, cmd.Start())
	b.Cleanup(func() { _ = cmd.Wait() })
	require.Eventually(b, func() bool {
		conn, err := net.Dial("tcp", address)
		return err == nil && conn.Close() == nil
	}, time.Minute, 10*time.Millisecond)
	return address
}

func writeFile(b *testing.B, text string) string {
	path := filepath.Join(b.TempDir(), "file")
	require.NoError(b, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func startSmokescreen(b *testing.B, mock string) string {
	rules := writeFile(b,
		"version: v1\nservices: []\ndefault: {project: bench, action: enforce, allowed_domains: ["+mockHost+"]}\n")
	config := writeFile(b,
		fmt.Sprintf("allow_missing_role: true\nnetwork: ip4\nallow_addresses: [%q]\nacl_file: %q\n", mock, rules))
	return startPeer(b, testenv.Tool(b, "smokescreen"), func(port string) []string {
		return []string{"--config-file", config, "--listen-ip", "127.0.0.1", "--listen-port", port}
	})
}

// startMitmproxy has it put the secret in each request.
func startMitmproxy(b *testing.B, mock *webtest.Server) (address string, authority []byte) {
	home := b.TempDir()
	address = startPeer(b, testenv.Peer(b, "python/bin/mitmdump"), func(port string) []string {
		return []string{
			"--quiet", "--listen-host", "127.0.0.1", "--listen-port", port, "--set", "confdir=" + home,
			"--set", "ssl_verify_upstream_trusted_ca=" + writeFile(b, string(mock.Authority)), "--modify-headers",
			"/~q/Authorization/" + dummySecret,
		}
	})
	authority, err := os.ReadFile(filepath.Join(home, "mitmproxy-ca-cert.pem"))
	require.NoError(b, err)
	return address, authority
}

func connect(proxy, mock string) (net.Conn, error) {
	conn, err := net.Dial("tcp", proxy) //nolint:noctx // it is on loopback
	if err != nil {
		return nil, err
	}
	fmt.Fprintf(conn, "CONNECT %s:%s HTTP/1.1\r\nHost: %[1]s:%[2]s\r\n\r\n", mockHost, portOf(mock))
	// Nothing follows the answer until the client has spoken.
	request := &http.Request{Method: http.MethodConnect}
	response, err := http.ReadResponse(bufio.NewReader(conn), request) //nolint:bodyclose // the body is the tunnel
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("the proxy said %s: %s", response.Status, response.Header)
	}
	return conn, err
}
