// Package remote runs sandboxes on another machine, such as a Linux server or the virtual machine of a Mac. It needs
// only a command that reaches that machine, and `sandbox` on the PATH there:
//
//	remote.Providers(remote.Options{Command: []string{"ssh", "box"}})
//
// It speaks over the command's standard streams, and opens no port. This process stays the sandbox's owner: the
// gateway, the secrets, the signing key, the log and the snapshots are all here, on the near side. The far side starts
// the engine, and sees what the guest sees.
package remote

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/google/shlex"

	"github.com/sandbox/sandbox/provider"
)

// Variable names the environment variable that [FromEnvironment] reads.
const Variable = "SANDBOX_VIA"

// minPatience is well over the time between the heartbeats of a connection that is idle.
const minPatience = 10 * time.Second

// Options say how to reach a machine. Only Command is required.
type Options struct {
	// Command runs a program on the machine, as `ssh box`, `limactl shell default`, `wsl` and `docker exec -i NAME` do.
	// "sandbox" and "remote" are appended. It is run once for each sandbox, and again whenever it ends too soon.
	Command []string
	// Patience is how long the two sides wait for each other when the connection has dropped. The far side then stops
	// the sandbox, and keeps its files for the near side to save. The default is 5 minutes, and the least 10 seconds.
	Patience time.Duration
}

// Providers returns the machine's engines, under their usual names and in their usual order: Firecracker, gVisor and
// runc. It does not contact the machine until one is probed.
func Providers(opts Options) []provider.Provider {
	m := &machine{command: slices.Clone(opts.Command), patience: cmp.Or(opts.Patience, 5*time.Minute)}
	if len(m.command) == 0 || m.patience < minPatience {
		m.invalid = fmt.Errorf("remote.Options needs a Command, and a Patience of at least %v", minPatience)
	}
	return m.engines()
}

// FromEnvironment returns the providers for the command in SANDBOX_VIA, which is split as a shell would split it. It
// returns nil if that is empty.
func FromEnvironment() []provider.Provider {
	command, err := shlex.Split(os.Getenv(Variable))
	if err != nil {
		return (&machine{invalid: fmt.Errorf("%s: %w", Variable, err)}).engines()
	}
	if len(command) == 0 {
		return nil
	}
	return Providers(Options{Command: command})
}

func (m *machine) engines() []provider.Provider {
	return []provider.Provider{
		&engine{m, "firecracker", provider.MicroVM},
		&engine{m, "gvisor", provider.UserKernel},
		&engine{m, "runc", provider.Container},
	}
}
