package sshbroker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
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
	known, err := readKnownHosts(loginOf(b).KnownHosts, c)
	if err != nil {
		return nil, err
	}
	auth, err := authMethod(ctx, b)
	if err != nil {
		return nil, err
	}
	config := &ssh.ClientConfig{User: loginOf(b).User, Auth: []ssh.AuthMethod{auth}, HostKeyCallback: known.check}
	// A server shows only one key, so it must be asked for a kind that is known. A line may also name an authority.
	config.HostKeyAlgorithms = known.algorithms
	server, err := handshake(ctx, c, config)
	if errors.Is(err, egress.ErrDenied) || errors.As(err, new(*ssh.AlgorithmNegotiationError)) {
		config.HostKeyAlgorithms = certificateAlgorithms
		if certified, err := handshake(ctx, c, config); err == nil {
			return certified, nil
		}
	}
	return server, err
}

var certificateAlgorithms = slices.DeleteFunc(ssh.SupportedAlgorithms().HostKeys, func(name string) bool {
	return !strings.Contains(name, "-cert-")
})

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

// A knownHost is what the known hosts say about one server.
type knownHost struct {
	callback   ssh.HostKeyCallback
	address    string
	algorithms []string
}

// noAddress stands in for the server's address, which has no say in what its key must be.
var noAddress = &net.TCPAddr{IP: net.IPv4zero}

// readKnownHosts looks for the name that the guest connected to, and then for the address of its route.
func readKnownHosts(files []string, c *egress.Conn) (knownHost, error) {
	if len(files) == 0 {
		home, _ := os.UserHomeDir() // without one, there is only the system's file
		files = slices.DeleteFunc([]string{filepath.Join(cmp.Or(home, "/"), ".ssh", "known_hosts"), "/etc/ssh/ssh_known_hosts"},
			func(file string) bool {
				_, err := os.Stat(file)
				return err != nil
			})
	}
	callback, err := knownhosts.New(files...)
	if err != nil {
		return knownHost{}, errors.New("the host's known_hosts cannot be read, or has a malformed line")
	}
	name := net.JoinHostPort(c.Host, strconv.Itoa(c.Port))
	for _, address := range []string{name, c.RouteAddress()} {
		// The error for a key that no server has lists the keys that are known.
		mismatch, ok := errors.AsType[*knownhosts.KeyError](callback(address, noAddress, hostKey(c.Identity()).PublicKey()))
		if !ok || len(mismatch.Want) == 0 {
			continue
		}
		known := knownHost{callback: callback, address: address}
		for _, want := range mismatch.Want {
			if want.Key.Type() == ssh.KeyAlgoRSA {
				known.algorithms = append(known.algorithms, ssh.KeyAlgoRSASHA512, ssh.KeyAlgoRSASHA256)
			} else {
				known.algorithms = append(known.algorithms, want.Key.Type())
			}
		}
		return known, nil
	}
	return knownHost{}, egress.Refuse("%s is not in the host's known_hosts; connect to it once from there",
		knownhosts.Normalize(name))
}

func (k knownHost) check(_ string, _ net.Addr, key ssh.PublicKey) error {
	if k.callback(k.address, noAddress, key) != nil {
		return egress.Refuse("the server's host key, %s, is not the one in the host's known_hosts", ssh.FingerprintSHA256(key))
	}
	return nil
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
