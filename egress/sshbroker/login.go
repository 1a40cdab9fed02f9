package sshbroker

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"strconv"
	"strings"

	"golang.org/x/crypto/ssh"
	"golang.org/x/crypto/ssh/agent"
	"golang.org/x/crypto/ssh/knownhosts"

	"github.com/sandbox/sandbox/egress"
)

// The guest reads this file's errors, so none names a path of the host's.

// logIn returns a connection to the real server, whose key it has checked before it used the broker's.
func logIn(ctx context.Context, c *egress.Conn, b egress.Broker) (ssh.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, loginTimeout)
	defer cancel()
	entries, err := readEntries(loginOf(b).KnownHosts)
	if err != nil {
		return nil, err
	}
	address := net.JoinHostPort(c.Host, strconv.Itoa(c.Port))
	known := lookUp(entries, address, c.RouteAddress())
	config := &ssh.ClientConfig{
		User: loginOf(b).User, HostKeyCallback: known.check, HostKeyAlgorithms: known.algorithms(),
	}
	if len(config.HostKeyAlgorithms) == 0 {
		name := knownhosts.Normalize(address)
		return nil, egress.Refuse("%s is not in the host's known_hosts; connect to it once from there", name)
	}
	auth, err := authMethod(ctx, b)
	if err != nil {
		return nil, err
	}
	config.Auth = []ssh.AuthMethod{auth}
	server, err := handshake(ctx, c, config)
	if mismatch, ok := errors.AsType[*ssh.AlgorithmNegotiationError](err); ok && mismatch.What == "host key" {
		return nil, egress.Refuse("the server's kind of host key is not the one in the host's known_hosts")
	}
	return server, err
}

func handshake(ctx context.Context, c *egress.Conn, config *ssh.ClientConfig) (ssh.Conn, error) {
	conn, err := c.Dial(ctx)
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	server, channels, requests, err := ssh.NewClientConn(conn, c.Host, config)
	if err != nil {
		conn.Close()
		return nil, err
	}
	return ssh.NewClient(server, channels, requests), nil // which refuses whatever the server asks for
}

// authMethod reads the broker's key, or connects to an agent until ctx ends.
func authMethod(ctx context.Context, b egress.Broker) (ssh.AuthMethod, error) {
	if b.Source == nil {
		return agentAt(ctx, os.Getenv("SSH_AUTH_SOCK"))
	}
	value, err := b.Value(ctx)
	if err != nil {
		return nil, err
	}
	if !strings.Contains(value, "\n") {
		if info, err := os.Stat(value); err == nil && info.Mode().Type() == fs.ModeSocket {
			return agentAt(ctx, value)
		}
		if value, err = (egress.Secret{Name: b.Name, Source: egress.File(value)}).Value(ctx); err != nil {
			return nil, fmt.Errorf("%s is neither a private key nor the path of one or of an agent", b.Name)
		}
	}
	signer, err := ssh.ParsePrivateKey([]byte(value))
	if errors.As(err, new(*ssh.PassphraseMissingError)) {
		return nil, fmt.Errorf("the key %s has a passphrase; add it to an agent, and use that", b.Name)
	}
	if err != nil {
		return nil, fmt.Errorf("%s is not a private key", b.Name)
	}
	return ssh.PublicKeys(signer), nil
}

func agentAt(ctx context.Context, socket string) (ssh.AuthMethod, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if err != nil {
		return nil, errors.New("the host's SSH agent cannot be reached")
	}
	context.AfterFunc(ctx, func() { conn.Close() })
	return ssh.PublicKeysCallback(agent.NewClient(conn).Signers), nil
}
