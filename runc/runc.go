// Package runc runs sandboxes as containers, which share the host's kernel. A
// Spec reaches it only by accepting the Container boundary.
//
// Each container has a user namespace, containerd's default seccomp profile and
// masked paths, no network, and no capability over the host. It works without
// root too, with a single user id and no disk limit.
package runc

import (
	"github.com/sandbox/sandbox/internal/engine/container"
	"github.com/sandbox/sandbox/provider"
)

const name = "runc"

// Options configure the provider. The zero value suits most hosts.
type Options struct {
	// Binary is the path of runc. By default it is looked for on PATH.
	Binary string
	// Agent is the path of sandbox-agent. By default it is found or built.
	Agent string
	// CgroupParent is the cgroup that holds sandboxes, such as
	// "/system.slice/app.service/sandboxes". It must exist. The default is the
	// process's own if that is delegated, and under systemd otherwise a scope for each sandbox.
	CgroupParent string

	_ [0]func() // so that it can gain fields of any type
}

// New returns the provider, which is named "runc".
func New(opts Options) provider.Provider {
	return newProvider(container.Options{Binary: opts.Binary, Agent: opts.Agent, CgroupParent: opts.CgroupParent})
}
