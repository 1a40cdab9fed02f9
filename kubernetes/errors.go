package kubernetes

import "errors"

// Test for these with [errors.Is]. Each comes with the cluster's own words. What
// the credentials or a quota do not allow is an [io/fs.ErrPermission].
var (
	// ErrUnschedulable is a Pod that fitted no node for [Options.ScheduleTimeout].
	ErrUnschedulable = errors.New("its Pod cannot be scheduled")
	// ErrPullFailed is an image, the user's or the agent's, that a node could not get.
	ErrPullFailed = errors.New("the node failed to pull")
	// ErrEvicted comes with sandbox.ErrDead after a drain, a preemption, pressure on
	// the node, or a write past [Options.Storage].
	ErrEvicted = errors.New("its Pod was evicted")
)
