// Package gvisor runs sandboxes on gVisor, whose kernel in user space answers
// the guest's system calls in place of the host's.
//
// It needs runsc release-20251215.0 or later, and works without root too.
package gvisor

import (
	"github.com/sandbox/sandbox/internal/engine/container"
	"github.com/sandbox/sandbox/provider"
)

const name = "gvisor"

// Options configure the provider. The zero value suits most hosts.
type Options struct {
	// Binary is the path of runsc. By default it is the one that
	// `sandbox install gvisor` fetched, or else the one on PATH.
	Binary string
	// Agent is the path of sandbox-agent. By default it is found or built.
	Agent string
	// CgroupParent is the cgroup that holds sandboxes, such as
	// "/system.slice/app.service/sandboxes". It must exist. The default is the
	// process's own if that is delegated, and under systemd otherwise a scope for each sandbox.
	CgroupParent string

	_ [0]func() // so that it can gain fields of any type
}

// New returns the provider, which is named "gvisor".
func New(opts Options) provider.Provider {
	return newProvider(container.Options{Binary: opts.Binary, Agent: opts.Agent, CgroupParent: opts.CgroupParent})
}
