package kubernetes

import "errors"

// Test for these errors with [errors.Is]. Each comes with the cluster's own words. A request that the credentials or
// a quota do not allow fails with an [io/fs.ErrPermission].
var (
	// ErrUnschedulable means that the Pod fitted no node for [Options.ScheduleTimeout].
	ErrUnschedulable = errors.New("kubernetes: the Pod cannot be scheduled")
	// ErrPullFailed means that a node could not get an image, either the user's or the agent's.
	ErrPullFailed = errors.New("kubernetes: the node failed to pull an image")
	// ErrEvicted comes with sandbox.ErrDead after a drain, a preemption, pressure on
	// the node, or a write past [Options.Storage].
	ErrEvicted = errors.New("kubernetes: the Pod was evicted")
)
