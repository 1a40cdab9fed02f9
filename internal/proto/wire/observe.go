package wire

import (
	"context"

	"github.com/sandbox/sandbox/provider"
)

// watching is the first answer to a request to observe. Sightings follow.
type watching struct{ IsSampling bool }

// A Watch is a guest's watch on its own processes.
type Watch interface {
	IsSampling() bool
	Close()
}

// Observe has the agent report what starts in the guest. The function that it
// returns passes the reports on, until the agent stops sending them.
func (c *Client) Observe(ctx context.Context) (follow func(observe func(provider.Sighting)), isSampling bool, _ error) {
	call, err := c.begin(ctx, request{Op: opObserve})
	if err != nil {
		return nil, false, err
	}
	var answer watching
	if err := call.recvValue(ctx, &answer); err != nil {
		call.Close()
		return nil, false, err
	}
	// The session's end is waited for, so a failure must not wait for that.
	call.explain = func(err error) error { return err }
	return func(observe func(provider.Sighting)) {
		defer call.Close()
		for {
			var s provider.Sighting
			if call.recvItem(context.Background(), &s) != nil {
				return
			}
			observe(s)
		}
	}, answer.IsSampling, nil
}

func serveObserve(ctx context.Context, c *call, guest Guest) error {
	answered := make(chan struct{})
	watch, err := guest.Observe(func(s provider.Sighting) {
		<-answered
		_ = c.sendValue(ctx, s) // the host has stopped listening
	})
	if err != nil {
		return err
	}
	defer watch.Close()
	err = c.sendValue(ctx, watching{watch.IsSampling()})
	if close(answered); err == nil {
		<-ctx.Done()
	}
	return err
}
