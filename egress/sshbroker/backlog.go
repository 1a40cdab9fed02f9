package sshbroker

import (
	"errors"
	"net"
	"sync"

	"golang.org/x/crypto/ssh"
)

const (
	// maxBacklog is a little more than the full windows of maxChannels channels.
	maxBacklog = 24 << 20
	// framing is more than what any cipher adds to a packet.
	framing = 128
	// overheadShare divides the length of a bulk transfer into more than its framing and window adjustments take.
	overheadShare = 64
)

var errBacklog = errors.New("the guest has sent too much that has not been passed on")

// A backlogConn fails once it has read maxBacklog more than its channels have passed on. Package ssh bounds only the
// payload that waits, and keeps each packet by itself, so one window of one-byte packets would take 100 MB.
type backlogConn struct {
	net.Conn

	mu      sync.Mutex
	backlog int
}

func (c *backlogConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if c.add(n) > maxBacklog {
		return 0, errBacklog
	}
	return n, err
}

// add changes the backlog and returns it. It stays above zero, so that a guest cannot save up.
func (c *backlogConn) add(n int) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.backlog = max(0, c.backlog+n)
	return c.backlog
}

// A countedChannel takes what passes through it off its connection's backlog.
type countedChannel struct {
	ssh.Channel
	conn *backlogConn
}

func (c countedChannel) Read(p []byte) (int, error) {
	n, err := c.Channel.Read(p)
	c.conn.add(-(n + framing + n/overheadShare))
	return n, err
}

// Write allows for the window adjustments with which the guest answers.
func (c countedChannel) Write(p []byte) (int, error) {
	n, err := c.Channel.Write(p)
	c.conn.add(-(framing + n/overheadShare))
	return n, err
}
