package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/sys/relay"
)

// maxPublishedConns bounds the connections to all published ports together, which leaves most of a sandbox's
// streams for other uses. Further clients wait.
const maxPublishedConns = 1024

// publishedPorts maps each listener on the host to its port in the guest.
type publishedPorts map[net.Listener]int

// listen opens a listener for each value of -p. It is called before the sandbox is made, so that a port that
// is in use fails at once.
func listen(ctx context.Context, entries []string) (publishedPorts, error) {
	all := publishedPorts{}
	for _, entry := range entries {
		if err := all.add(ctx, entry); err != nil {
			all.close()
			return nil, fmt.Errorf("-p %s: %w", entry, err)
		}
	}
	return all, nil
}

// add opens the listener for one [ADDR:]HOSTPORT:PORT.
func (f publishedPorts) add(ctx context.Context, entry string) error {
	colon := strings.LastIndexByte(entry, ':')
	port, err := strconv.ParseUint(entry[colon+1:], 10, 16)
	if colon <= 0 || err != nil || port == 0 {
		return errors.New("use HOSTPORT:PORT, such as 8080:80")
	}
	address := entry[:colon]
	if strings.LastIndexByte(address, ':') <= 0 {
		address = "127.0.0.1:" + strings.TrimPrefix(address, ":")
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return err
	}
	f[listener] = int(port)
	return nil
}

// serve relays the clients of every listener to sb, in the background, until the listeners are closed.
func (f publishedPorts) serve(sb sandbox.Sandbox) {
	slots := make(chan struct{}, maxPublishedConns) // netutil.LimitListener would hide a client's CloseWrite
	for listener, port := range f {
		go func() {
			for {
				client, err := listener.Accept()
				if err != nil {
					return
				}
				slots <- struct{}{}
				go func() {
					defer func() { <-slots }()
					defer client.Close()
					conn, err := sb.Dial(context.Background(), port)
					if err != nil {
						return
					}
					relay.Join(client, conn)
				}()
			}
		}()
	}
}

func (f publishedPorts) close() {
	for listener := range f {
		listener.Close()
	}
}
