package main

import (
	"context"
	"net"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"

	"github.com/sandbox/sandbox"
)

// A busyListener is a listener with so many clients waiting.
type busyListener struct {
	net.Listener
	left int
}

func (c *busyListener) Accept() (net.Conn, error) {
	c.left--
	if c.left < 0 {
		return nil, net.ErrClosed
	}
	client, _ := net.Pipe()
	return client, nil
}

// A slowSandbox holds each connection until it is told to refuse one.
type slowSandbox struct {
	sandbox.Sandbox
	dialed, refuse chan struct{}
}

func (g slowSandbox) Dial(context.Context, int) (net.Conn, error) {
	g.dialed <- struct{}{}
	<-g.refuse
	return nil, net.ErrClosed
}

func TestPublishedPortsShareABound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		guest := slowSandbox{dialed: make(chan struct{}, 2*maxPublishedConns), refuse: make(chan struct{})}
		defer close(guest.refuse)
		publishedPorts{&busyListener{left: maxPublishedConns}: 80, &busyListener{left: maxPublishedConns}: 81}.serve(guest)
		synctest.Wait()
		assert.Len(t, guest.dialed, maxPublishedConns)
		guest.refuse <- struct{}{}
		synctest.Wait()
		assert.Len(t, guest.dialed, maxPublishedConns+1)
	})
}
