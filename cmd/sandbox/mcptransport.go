package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sandbox/sandbox/internal/specfile"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/server/mcp"
)

// An mcpTransport serves a server's clients until they have left, or serving ends.
type mcpTransport func(serving context.Context, server *mcp.Server) error

func overStandardIO(serving context.Context, server *mcp.Server) error {
	return server.Run(serving, &sdk.IOTransport{Reader: os.Stdin, Writer: replyWriter{serving}})
}

// overHTTP listens on an address, which must be on loopback. The transport that it returns must be called.
func overHTTP(ctx context.Context, address string) (mcpTransport, error) {
	host, _, err := net.SplitHostPort(address)
	if err != nil || host != "" && host != "localhost" && !net.ParseIP(host).IsLoopback() {
		return nil, errors.New("--http: give a port on loopback, such as 127.0.0.1:8000")
	}
	key, err := mcpKey()
	if err != nil {
		return nil, err
	}
	httpServer, listener, err := listenFor(ctx, address, specfile.TLS{})
	if err != nil {
		return nil, fmt.Errorf("--http: %w", err)
	}
	return func(serving context.Context, server *mcp.Server) error {
		httpServer.Handler = server.Handler(serving, key)
		fmt.Printf("http://%s/\n", listener.Addr())
		defer context.AfterFunc(serving, func() { httpServer.Close() })()
		return httpServer.Serve(listener)
	}, nil
}

const mcpKeyVariable = "SANDBOX_MCP_KEY"

// mcpKey returns the key that HTTP clients must have: that of the environment, or else one in the state directory.
func mcpKey() (string, error) {
	if key := strings.TrimSpace(os.Getenv(mcpKeyVariable)); key != "" {
		if len(key) < 16 {
			return "", fmt.Errorf("%s must have at least 16 characters", mcpKeyVariable)
		}
		return key, nil
	}
	dir, err := state.Default()
	if err != nil {
		return "", err
	}
	path := filepath.Join(dir, "mcp-key")
	tell("the key is in %s", path)
	return readOrCreateKey(path)
}

// A replyWriter is standard output until serving ends. A client that has stopped reading
// would otherwise keep the server from ending, and the changes from being taken out.
type replyWriter struct{ serving context.Context }

func (w replyWriter) Write(data []byte) (int, error) {
	if err := w.serving.Err(); err != nil {
		return 0, err
	}
	var n int
	kept := bytes.Clone(data) // the write may outlast this call
	written := make(chan error, 1)
	go func() {
		var err error
		n, err = os.Stdout.Write(kept)
		written <- err
	}()
	select {
	case err := <-written:
		return n, err
	case <-w.serving.Done():
		return 0, w.serving.Err()
	}
}

func (replyWriter) Close() error { return nil }
