//go:build linux

package limiter

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/sandbox/sandbox/provider"
)

// answerTimeout bounds the wait for a supervisor that has been stopped.
const answerTimeout = 30 * time.Second

// A Client is the owner's end of a limiter. It closes its connection when the supervisor has ended.
type Client struct {
	conn io.Closer
	// killRequests gets a value for each report with WantsKill.
	killRequests chan struct{}
	// done is closed when the connection has ended.
	done chan struct{}

	// mu guards the fields below it.
	mu         sync.Mutex
	requests   *json.Encoder
	lastID     int
	waiting    map[int]chan<- report
	kills      int
	killReason killReason
}

// NewClient returns a Client on conn, which is the other end of the connection that [Run] has.
func NewClient(conn io.ReadWriteCloser) *Client {
	c := &Client{
		conn:         conn,
		killRequests: make(chan struct{}, 1), done: make(chan struct{}),
		requests: json.NewEncoder(conn), waiting: map[int]chan<- report{},
	}
	go c.readReports(conn)
	return c
}

// Close ends the connection. The limits still hold.
func (c *Client) Close() { c.conn.Close() }

// readReports handles each report on conn until the connection ends.
func (c *Client) readReports(conn io.ReadCloser) {
	defer close(c.done)
	defer conn.Close()
	reports := json.NewDecoder(conn)
	for {
		var r report
		if reports.Decode(&r) != nil {
			return
		}
		c.receive(r)
	}
}

// receive records what a report says, and passes the report to the call that waits for it.
func (c *Client) receive(r report) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.kills = r.Kills
	if c.killReason == "" {
		c.killReason = r.Ending
	}
	if r.WantsKill {
		c.killRequests <- struct{}{} // never blocks, since the limiter asks once and waits
	}
	if waiter, ok := c.waiting[r.ID]; ok {
		delete(c.waiting, r.ID)
		waiter <- r
	}
}

// call sends req, and waits for the report that answers it.
func (c *Client) call(req request) (report, error) {
	answer := make(chan report, 1)
	c.mu.Lock()
	c.lastID++
	req.ID = c.lastID
	c.waiting[req.ID] = answer
	err := c.requests.Encode(req)
	c.mu.Unlock()
	errGone := fmt.Errorf("%w: the sandbox's supervisor has gone", provider.ErrDead)
	if err != nil {
		return report{}, errGone
	}
	select {
	case r := <-answer:
		return r, nil
	case <-c.done:
		return report{}, errGone
	case <-time.After(answerTimeout):
		return report{}, errors.New("the sandbox's supervisor does not answer")
	}
}

// Ready waits until the limits are enforced.
func (c *Client) Ready() error {
	_, err := c.call(request{})
	return err
}

// ServeKillRequests calls kill each time that the limiter wants the agent to kill a process, until the supervisor ends.
func (c *Client) ServeKillRequests(kill func()) {
	for {
		select {
		case <-c.done:
			return
		case <-c.killRequests:
		}
		kill()
		c.mu.Lock()
		_ = c.requests.Encode(request{HasKilled: true}) // if the supervisor has gone, done says so
		c.mu.Unlock()
	}
}

// SetMemory changes the limits on memory.
func (c *Client) SetMemory(memory Memory) error {
	_, err := c.call(request{Memory: &memory})
	return err
}

// Usage has the limiter measure the sandbox, and returns the result.
func (c *Client) Usage() (Usage, error) {
	r, err := c.call(request{Measure: true})
	return r.Usage, err
}

// Kills returns how often processes were killed for lack of memory. A kill is counted before the exit of its victim
// can be seen.
func (c *Client) Kills() int {
	_, _ = c.call(request{}) // without an answer, the last count stands
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.kills
}

// Cause returns why the limiter killed the sandbox, or nil if it did not. It waits for the supervisor to end.
func (c *Client) Cause() error {
	<-c.done
	c.mu.Lock()
	defer c.mu.Unlock()
	switch c.killReason {
	case outOfMemory:
		return provider.ErrOutOfMemory
	case tooManyTasks:
		return fmt.Errorf("%w: the sandbox had too many processes", provider.ErrLimit)
	}
	return nil
}
