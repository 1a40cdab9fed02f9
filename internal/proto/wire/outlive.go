package wire

import (
	"context"
	"time"
)

// The calls to an [OutlivingAgent]. They need version 2.
const (
	opOutlive       op = "outlive"
	opTakeOver      op = "take-over"
	opReleaseOutput op = "release-output"
)

// An OutlivingAgent is an [Agent] that can pass from one host process to another.
type OutlivingAgent interface {
	Outlive(Outliving)
	TakeOver() error
	ReleaseOutput()
}

// Outliving says what an agent is to do when its session ends.
type Outliving struct {
	// IsOn has the agent wait for another session, and hold the output that the last one was reading. A command then
	// waits, and drops none of that, until it has a reader again.
	IsOn bool
	// StopIn, if set, stops the workload so long from now, until the next call. It is for a guest that nothing on the
	// host watches.
	StopIn time.Duration
}

// Outlive tells the agent whether another host may follow this one.
func (c *Client) Outlive(ctx context.Context, o Outliving) error {
	return c.do(ctx, request{Op: opOutlive, Outliving: &o})
}

// TakeOver has the agent undo what the last host left unfinished, such as a freeze.
func (c *Client) TakeOver(ctx context.Context) error { return c.do(ctx, request{Op: opTakeOver}) }

// ReleaseOutput lets the commands go on whose output is still held for an earlier session.
func (c *Client) ReleaseOutput(ctx context.Context) error {
	return c.do(ctx, request{Op: opReleaseOutput})
}

// A Holder is a [provider.Output] that can keep its place for a later session.
type Holder interface {
	// Hold takes the place of Close when the session has ended.
	Hold()
}

// serveOutliving serves req, if that is a call to an [OutlivingAgent] and guest is one.
func serveOutliving(ctx context.Context, c *call, guest Agent, req request) (handled bool, _ error) {
	agent, canOutlive := guest.(OutlivingAgent)
	switch {
	case !canOutlive:
		return false, nil
	case req.Op == opOutlive && req.Outliving != nil:
		agent.Outlive(*req.Outliving)
		return true, c.acknowledge(ctx, nil)
	case req.Op == opTakeOver:
		return true, c.acknowledge(ctx, agent.TakeOver())
	case req.Op == opReleaseOutput:
		agent.ReleaseOutput()
		return true, c.acknowledge(ctx, nil)
	}
	return false, nil
}
