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

// maxForwarded is for all the ports together, and leaves most of a sandbox's streams to others. Further clients wait.
const maxForwarded = 1024

// forwards maps each listener to a guest port.
type forwards map[net.Listener]int

// listen comes before the sandbox is made, so that a port in use fails at once.
func listen(ctx context.Context, entries []string) (forwards, error) {
	all := forwards{}
	for _, entry := range entries {
		if err := all.add(ctx, entry); err != nil {
			all.close()
			return nil, fmt.Errorf("-p %s: %w", entry, err)
		}
	}
	return all, nil
}

func (f forwards) add(ctx context.Context, entry string) error {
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
	if err == nil {
		f[listener] = int(port)
	}
	return err
}

func (f forwards) serve(sb sandbox.Sandbox) {
	slots := make(chan struct{}, maxForwarded) // netutil.LimitListener would hide a client's CloseWrite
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
					if guest, err := sb.Dial(context.Background(), port); err == nil {
						relay.Join(client, guest)
					}
				}()
			}
		}()
	}
}

func (f forwards) close() {
	for listener := range f {
		listener.Close()
	}
}
