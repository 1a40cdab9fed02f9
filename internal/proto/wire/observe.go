package wire

import (
	"context"

	"github.com/sandbox/sandbox/provider"
)

// watching is the first answer to a request to observe. Sightings follow.
type watching struct{ IsSampling bool }

// A Watch is a guest's watch on its own processes.
type Watch interface {
	// IsSampling reports whether the watch polls, and so can miss a process that is short-lived.
	IsSampling() bool
	Close()
}

// Observe has the agent report each program that starts in the guest. follow passes the reports to its argument, and
// returns when the agent stops sending them.
func (c *Client) Observe(
	ctx context.Context,
) (follow func(observe func(provider.Sighting)), isSampling bool, _ error) {
	call, err := c.begin(ctx, request{Op: opObserve})
	if err != nil {
		return nil, false, err
	}
	var answer watching
	if err := call.recvValue(ctx, &answer); err != nil {
		call.Close()
		return nil, false, err
	}
	// Client.Lost may wait for follow to return, so a failure in follow must not call Lost.
	call.translate = func(err error) error { return err }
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

// serveObserve answers the call, and then sends sightings until the call ends.
func serveObserve(ctx context.Context, c *call, guest Agent) error {
	answered := make(chan struct{})
	watch, err := guest.Observe(func(s provider.Sighting) {
		<-answered
		_ = c.sendValue(ctx, s) // an error means that the host has stopped listening
	})
	if err != nil {
		return err
	}
	defer watch.Close()
	err = c.sendValue(ctx, watching{watch.IsSampling()})
	close(answered)
	if err != nil {
		return err
	}
	<-ctx.Done()
	return nil
}
