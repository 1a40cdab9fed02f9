package main

import (
	"context"
	"net"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"

	"github.com/sandbox/sandbox"
)

// A crowd is a listener with so many clients waiting.
type crowd struct {
	net.Listener
	left int
}

func (c *crowd) Accept() (net.Conn, error) {
	if c.left--; c.left < 0 {
		return nil, net.ErrClosed
	}
	client, _ := net.Pipe()
	return client, nil
}

// A slowGuest holds each connection until it is told to refuse one.
type slowGuest struct {
	sandbox.Sandbox
	dialed, refuse chan struct{}
}

func (g slowGuest) Dial(context.Context, int) (net.Conn, error) {
	g.dialed <- struct{}{}
	<-g.refuse
	return nil, net.ErrClosed
}

func TestPublishedPortsShareABound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		guest := slowGuest{dialed: make(chan struct{}, 2*maxForwarded), refuse: make(chan struct{})}
		defer close(guest.refuse)
		forwards{&crowd{left: maxForwarded}: 80, &crowd{left: maxForwarded}: 81}.serve(guest)
		synctest.Wait()
		assert.Len(t, guest.dialed, maxForwarded)
		guest.refuse <- struct{}{}
		synctest.Wait()
		assert.Len(t, guest.dialed, maxForwarded+1)
	})
}
