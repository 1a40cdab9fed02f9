// Package firecracker runs each sandbox in a microVM, with a kernel of its own.
//
// The guest has no network card; vsock to the agent is its only way out. The Firecracker process, which this package
// calls the monitor, runs under its jailer, with its own user id, root directory and cgroup, and its seccomp filters.
// There are no binds, and no host image.
package firecracker

import (
	"time"

	"github.com/sandbox/sandbox/provider"
)

const name = "firecracker"

// Options configure the provider. The zero value suits a host that has
// Firecracker on PATH and a distribution's kernel in /boot.
type Options struct {
	// Binary is the path of firecracker. By default it is looked for on PATH,
	// also under a release's name, such as firecracker-v1.16.1-x86_64.
	Binary string
	// Jailer is by default looked for beside Binary, and then on PATH.
	Jailer string
	// WithoutJailer runs Firecracker as the calling user, with only its seccomp
	// filters and namespaces around it. It needs no root. Info.Caveats shows it.
	WithoutJailer bool
	// WithoutSeccomp accepts a build that has no seccomp filters, as GNU and debug builds have none.
	// SANDBOX_FIRECRACKER_WITHOUT_SECCOMP=1 does the same. Info.Caveats shows it.
	WithoutSeccomp bool

	// Kernel is an uncompressed vmlinux, or a distribution's vmlinuz. The default
	// is $SANDBOX_KERNEL, or else the newest that has every driver: beside Binary, or in /boot.
	Kernel string
	// Modules is the directory of Kernel's modules, if it needs any. By default
	// it is looked for in ../lib/modules from Kernel, and in /lib/modules.
	Modules string
	// KernelArgs are added to the kernel's command line, which the guest can read.
	KernelArgs string
	// BootTimeout bounds each boot and restore, and each pause for a snapshot.
	// The default is $SANDBOX_BOOT_TIMEOUT, or 15 seconds.
	BootTimeout time.Duration

	// DiskBytesPerSecond and DiskOpsPerSecond, if set, throttle each of a guest's disks.
	DiskBytesPerSecond, DiskOpsPerSecond int64

	// Agent is the path of sandbox-agent. By default it is found or built.
	Agent string
	// CgroupParent is the cgroup that holds sandboxes. It must exist. The default is the
	// process's own if that is delegated, and under systemd otherwise a scope for each sandbox.
	CgroupParent string

	_ [0]func() // so that it can gain fields of any type
}

// New returns the provider, which is named "firecracker".
func New(opts Options) provider.Provider { return newProvider(opts) }
