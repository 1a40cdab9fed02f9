// Package description holds the one description of a sandbox: what was asked for, and what the engine gave.
//
// Info, List and the log show it. A save stores its [Settings] with the name, and the journal keeps them for
// recovery. A fork, a rollback, a restart and a resume ask for a new sandbox with them, and a claim rewrites them.
package description

import (
	"maps"
	"path"
	"sync"
	"time"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

// A Sandbox describes one run of a sandbox. Its maps and slices are never changed in place, so copies may share them.
type Sandbox struct {
	// ID is new at each run. Name is set if the sandbox is persistent.
	ID, Name, Namespace string
	Created             time.Time

	// Settings are what was asked for, as far as that is stored.
	Settings Settings
	// These are the rest of what was asked for. Reset is the spec's, and Egress is the policy in force.
	KeepFiles bool
	Reset     uint32
	Egress    egress.Policy
	// ClaimEnv is the part of Settings.Env that came with a claim or an adoption, which the engine does not know.
	ClaimEnv map[string]string

	// Actual is what the router chose and the engine reported.
	Actual Actual

	// HasGateway says that the guest has been connected to a gateway, whose identity is Settings.Gateway.
	HasGateway bool
	// Marked says that a command has been given a secret's real value.
	Marked bool
	// AwaitsTask says that a workspace's changes so far are only the set-up of a snapshot or a pool.
	AwaitsTask bool
	// Losses says, in sentences, what the saves of the name and the volumes lack.
	Losses []string
}

// Actual is the part of a description that the host decides. It is stored, under these names, for an adopter.
type Actual struct {
	Provider     string
	Isolation    provider.Isolation
	Capabilities provider.Capabilities
	// Limits are those that are enforced, and Unenforced lists the defaults that the provider cannot enforce.
	Limits     provider.Limits
	Unenforced []provider.Feature
	// Rejected holds the providers that came earlier in the order.
	Rejected []Rejection
	// Guest is zero until the engine has started.
	Guest provider.Info
}

// A Rejection is why one provider could not take the sandbox.
type Rejection struct {
	Provider  string
	Obstacles []provider.Obstacle
}

// Abs returns a guest's path as the gate sees it: absolute and clean. Links in it may still lead elsewhere.
func (d Sandbox) Abs(name string) string {
	return path.Clean(fileops.Files{Dir: d.Actual.Guest.Dir}.Abs(name))
}

// Current holds the present description of one sandbox, which its gate, its persistence and its owner share.
// It is safe for concurrent use.
type Current struct {
	mu    sync.Mutex
	value Sandbox
}

// NewCurrent returns a holder of a sandbox's first description.
func NewCurrent(first Sandbox) *Current { return &Current{value: first} }

// Get returns the description as it is now.
func (c *Current) Get() Sandbox {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.value
}

// Update changes the description in one step. change must replace a map or a slice, and not write to it.
func (c *Current) Update(change func(*Sandbox)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change(&c.value)
}

// Merged returns a new map with the entries of under, and those of over in their place.
func Merged(under, over map[string]string) map[string]string {
	if len(under) == 0 {
		return maps.Clone(over)
	}
	all := maps.Clone(under)
	maps.Copy(all, over)
	return all
}
