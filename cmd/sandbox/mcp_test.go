//go:build linux

package main

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

func checkoutWithNotes(t *testing.T) (dir string, notes func() string) {
	dir = t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "notes"), []byte("first\n"), 0o644))
	return dir, func() string {
		text, err := os.ReadFile(filepath.Join(dir, "notes"))
		require.NoError(t, err)
		return string(text)
	}
}

func TestMCPWithTheTypeScriptClient(t *testing.T) {
	u := newUser(t)
	checkout, notes := checkoutWithNotes(t)
	patch, bundle := filepath.Join(t.TempDir(), "patch"), filepath.Join(t.TempDir(), "bundle")
	client := exec.CommandContext(t.Context(), testenv.Tool(t, "node"), "testdata/mcp-client.cjs",
		filepath.Join(bin, "sandbox"), "mcp", "--provider=gvisor", "--image=dir:"+testenv.Image(t, "interpreter"),
		"--user=user",
		"--name=agent", "--workspace", checkout, "--patch", patch, "--audit-bundle", bundle)
	client.Env = append([]string{"NODE_PATH=" + testenv.SDK(t, "node_modules")}, u.env...)
	output, err := client.CombinedOutput()
	require.NoError(t, err, string(output))

	assert.Equal(t, "first\n", notes())
	written, err := os.ReadFile(patch)
	require.NoError(t, err, string(output))
	assert.Contains(t, string(written), "-first\n+second\n")
	record := u.run("audit", "show", bundle)
	assert.Zero(t, record.status, record.stderr)
	assert.Contains(t, record.stdout, "len(sales)")
	assert.Contains(t, u.run("audit", "show", bundle+".1").stdout, "del sales", "what was rolled back is on record too")
	assert.NotContains(t, u.run("snapshot", "ls").stdout, "memory", "the model's snapshots are removed")
	again := u.run("run", "--name=agent", "--patch=-", "--", "true")
	assert.Equal(t, string(written), again.stdout, again.stderr)
}

func TestMCPOverHTTPKeepsThePatchCurrent(t *testing.T) {
	u := newUser(t)
	assert.Contains(t, u.run("mcp", "--http=0.0.0.0:0").stderr, "on loopback")
	checkout, _ := checkoutWithNotes(t)
	patch := filepath.Join(t.TempDir(), "patch")
	u.env = append(u.env, "SANDBOX_MCP_KEY=dummy-key-of-the-test")
	server := u.command("mcp", "--provider=runc", "--http=127.0.0.1:0", "--workspace", checkout, "--patch", patch)
	server.Stderr = t.Output()
	printed, err := server.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, server.Start())
	var url string
	_, err = fmt.Fscanln(printed, &url)
	require.NoError(t, err)
	transport := &sdk.StreamableClientTransport{Endpoint: url, HTTPClient: &http.Client{Transport: bearer("dummy-key-of-the-test")}}
	session, err := sdk.NewClient(&sdk.Implementation{Name: "test"}, nil).Connect(t.Context(), transport, nil)
	require.NoError(t, err)
	defer session.Close()
	shell := func(command string) {
		_, err = session.CallTool(t.Context(), &sdk.CallToolParams{Name: "shell", Arguments: map[string]any{"command": command}})
		require.NoError(t, err)
	}

	shell("echo second >notes; touch .env")
	written, err := os.ReadFile(patch)
	require.NoError(t, err)
	assert.Contains(t, string(written), "-first\n+second\n")
	shell("rm .env")
	require.NoError(t, server.Process.Signal(syscall.SIGTERM))
	assert.NoError(t, server.Wait())
}

type bearer string

func (key bearer) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Header.Set("Authorization", "Bearer "+string(key))
	return http.DefaultTransport.RoundTrip(r)
}

func TestMCPFinishesInTheMiddleOfACall(t *testing.T) {
	u := newUser(t)
	for _, ending := range []string{"input", "signal"} {
		checkout, notes := checkoutWithNotes(t)
		server := u.command("mcp", "--provider=gvisor", "--workspace", checkout, "--apply")
		server.Stderr = t.Output()
		requests, err := server.StdinPipe()
		require.NoError(t, err)
		replies, err := server.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, server.Start())
		session, err := sdk.NewClient(&sdk.Implementation{Name: "test"}, nil).
			Connect(t.Context(), &sdk.IOTransport{Reader: replies, Writer: requests}, nil)
		require.NoError(t, err)
		shell := func(command string) error {
			_, err := session.CallTool(t.Context(),
				&sdk.CallToolParams{Name: "run_command", Arguments: map[string]any{"command": command, "timeout_seconds": 600}})
			return err
		}
		go shell("echo second >notes; sleep 1000") //nolint:errcheck // the server goes away
		require.NoError(t, shell("until grep second notes; do :; done"))

		if ending == "input" {
			require.NoError(t, requests.Close())
		} else {
			require.NoError(t, server.Process.Signal(syscall.SIGTERM))
		}
		assert.Zero(t, statusOf(server), ending)
		assert.Equal(t, "second\n", notes(), ending)
	}
}

func TestMCPFinishesThoughNobodyReadsItsReply(t *testing.T) {
	checkout, notes := checkoutWithNotes(t)
	server := newUser(t).command("mcp", "--provider=gvisor", "--workspace", checkout, "--apply", "--max-output=1MiB")
	server.Stderr = t.Output()
	requests, err := server.StdinPipe()
	require.NoError(t, err)
	replies, err := server.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, server.Start())
	defer time.AfterFunc(time.Minute, func() { _ = server.Process.Kill() }).Stop()
	_, err = io.WriteString(requests,
		`{"jsonrpc":"2.0","id":1,"method":"initialize","params":{"protocolVersion":"2025-06-18","capabilities":{},"clientInfo":{"name":"test","version":"1"}}}
{"jsonrpc":"2.0","method":"notifications/initialized"}
{"jsonrpc":"2.0","id":2,"method":"tools/call","params":{"name":"run_command","arguments":{"command":"echo second >notes; seq 200000"}}}
`)
	require.NoError(t, err)
	_, err = io.CopyN(io.Discard, replies, 16<<10) // which is well into the second reply
	require.NoError(t, err)

	require.NoError(t, server.Process.Signal(syscall.SIGTERM))
	assert.Zero(t, statusOf(server))
	assert.Equal(t, "second\n", notes())
}

func TestMCPRefusesBadFlags(t *testing.T) {
	u := newUser(t)
	for flag, want := range map[string]string{
		"--patch=-": "carries the protocol", "--max-output=10": "1KiB", "--apply": "need --workspace",
	} {
		got := u.run("mcp", flag)
		assert.Equal(t, exitFailed, got.status)
		assert.Contains(t, got.stderr, want)
		assert.Empty(t, got.stdout)
	}
}
