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

// timeToAnswer bounds the wait for a supervisor that has been stopped.
const timeToAnswer = 30 * time.Second

// A Client is the owner's end of a limiter. It closes its connection when the supervisor has ended.
type Client struct {
	shed chan struct{}
	done chan struct{}

	// mu guards the fields below it.
	mu       sync.Mutex
	requests *json.Encoder
	lastID   int
	waiting  map[int]chan<- report
	kills    int
	ending   ending
}

// NewClient takes the other end of the connection that [Run] has.
func NewClient(conn io.ReadWriteCloser) *Client {
	c := &Client{
		shed: make(chan struct{}, 1), done: make(chan struct{}),
		requests: json.NewEncoder(conn), waiting: map[int]chan<- report{},
	}
	go func() {
		defer close(c.done)
		defer conn.Close()
		for reports := json.NewDecoder(conn); ; {
			var r report
			if reports.Decode(&r) != nil {
				return
			}
			c.receive(r)
		}
	}()
	return c
}

func (c *Client) receive(r report) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.kills = r.Kills
	if c.ending == "" {
		c.ending = r.Ending
	}
	if r.Shed {
		c.shed <- struct{}{} // it has room, since the limiter asks once and waits
	}
	if waiter, ok := c.waiting[r.ID]; ok {
		delete(c.waiting, r.ID)
		waiter <- r
	}
}

func (c *Client) call(req request) (report, error) {
	answer := make(chan report, 1)
	c.mu.Lock()
	c.lastID++
	req.ID = c.lastID
	c.waiting[req.ID] = answer
	err := c.requests.Encode(req)
	c.mu.Unlock()
	errGone := fmt.Errorf("%w: its supervisor has gone", provider.ErrDead)
	if err != nil {
		return report{}, errGone
	}
	select {
	case r := <-answer:
		return r, nil
	case <-c.done:
		return report{}, errGone
	case <-time.After(timeToAnswer):
		return report{}, errors.New("the sandbox's supervisor does not answer")
	}
}

// Ready waits until the limits are enforced.
func (c *Client) Ready() error {
	_, err := c.call(request{})
	return err
}

// ServeShedding calls kill each time that the limiter wants the agent to kill a process, until the supervisor ends.
func (c *Client) ServeShedding(kill func()) {
	for {
		select {
		case <-c.done:
			return
		case <-c.shed:
		}
		kill()
		c.mu.Lock()
		_ = c.requests.Encode(request{HasShed: true}) // if the supervisor has gone, done says so
		c.mu.Unlock()
	}
}

// SetMemory changes the limits on memory.
func (c *Client) SetMemory(memory Memory) error {
	_, err := c.call(request{Memory: &memory})
	return err
}

// Usage takes a fresh measure.
func (c *Client) Usage() (Usage, error) {
	r, err := c.call(request{Measure: true})
	return r.Usage, err
}

// Kills counts the times that processes were killed for lack of memory, each before an exit can be seen.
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
	switch c.ending {
	case outOfMemory:
		return provider.ErrOutOfMemory
	case tooManyTasks:
		return fmt.Errorf("%w: it had too many processes", provider.ErrLimit)
	}
	return nil
}
