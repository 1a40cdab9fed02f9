// Package bootconfig holds what the host and the agent of a microVM must agree on in order to boot: the
// configuration that the host puts on the kernel's command line, and a few constants.
package bootconfig

import (
	"flag"
	"fmt"
	"strconv"
	"strings"
)

const (
	// Port is the vsock port on which the agent waits for the host. It must never change, since the agents in memory
	// snapshots listen on it.
	Port = 1024
	// ModulesDir is the directory of the initramfs that holds the kernel's modules. Their names sort in load order.
	ModulesDir = "/modules"
	// ContainerModulesDir has those that only a guest with [Config.Containers] loads, after the others.
	ContainerModulesDir = "/container-modules"
	// EmptySlot is the size in bytes of the placeholder disk in a slot that no mount has filled yet.
	EmptySlot = 4096
	// WriteFailure is what the agent prints on the console when it ends the machine because a disk write has failed.
	WriteFailure = "the disk refused a write"
)

// Config tells the agent how to set up a machine. It travels on the kernel's command line, which the workload can
// read, so it must hold nothing secret.
//
// The machine's first disk is writable and takes the guest's changes. The next disks hold the image's layers, bottom
// first, as directories 0, 1, and so on. The remaining disks are slots, which the host fills to add a mount.
type Config struct {
	// LayersPerDisk has the number of layers on each of the image's disks.
	LayersPerDisk []int
	// HasBase says that the last of the image's disks holds a snapshot of an earlier sandbox's changes.
	HasBase bool
	// AllowNewPrivileges lets the workload gain privileges from setuid programs and file capabilities.
	AllowNewPrivileges bool
	// Containers lets the workload run a container engine.
	Containers bool
	// OnlyChanges asks for a salvage: the machine runs no workload, and serves the changes that an earlier machine
	// left on the first disk. It has the earlier machine's other disks too, with an empty slot for any that is lost.
	OnlyChanges bool
	// Unjournalled says that the earlier machine ran the first release's agent. A salvage then needs no other disk.
	Unjournalled bool

	// Memory, Processes and CPUs limit the workload. Zero means no limit.
	Memory    int64
	Processes int
	CPUs      float64

	// Channel, if set, is the path of a serial port that leads to the host, in place of vsock.
	Channel string
}

// containersFlag is passed only if it is set, since an older agent refuses a flag that it does not know.
const containersFlag = "containers"

// flags binds each field of c to its flag, for both Args and Parse.
func (c *Config) flags() *flag.FlagSet {
	flags := flag.NewFlagSet("boot", flag.ContinueOnError)
	flags.Var((*counts)(&c.LayersPerDisk), "layers", "")
	flags.BoolVar(&c.HasBase, "base", c.HasBase, "")
	flags.BoolVar(&c.AllowNewPrivileges, "newprivs", c.AllowNewPrivileges, "")
	flags.BoolVar(&c.Containers, containersFlag, c.Containers, "")
	flags.BoolVar(&c.OnlyChanges, "salvage", c.OnlyChanges, "")
	flags.BoolVar(&c.Unjournalled, "unjournalled", c.Unjournalled, "")
	flags.Int64Var(&c.Memory, "memory", c.Memory, "")
	flags.IntVar(&c.Processes, "pids", c.Processes, "")
	flags.Float64Var(&c.CPUs, "cpus", c.CPUs, "")
	flags.StringVar(&c.Channel, "channel", c.Channel, "")
	return flags
}

// Args returns the arguments to start the agent with.
func (c Config) Args() []string {
	args := []string{"boot"}
	c.flags().VisitAll(func(f *flag.Flag) {
		if f.Name != containersFlag || c.Containers {
			args = append(args, fmt.Sprintf("-%s=%s", f.Name, f.Value))
		}
	})
	return args
}

// Parse reads the arguments that follow "boot" in [Config.Args].
func Parse(args []string) (Config, error) {
	var c Config
	err := c.flags().Parse(args)
	return c, err
}

// counts is a [flag.Value] for numbers that are separated by commas.
type counts []int

func (c *counts) String() string {
	fields := make([]string, len(*c))
	for i, n := range *c {
		fields[i] = strconv.Itoa(n)
	}
	return strings.Join(fields, ",")
}

func (c *counts) Set(text string) error {
	for field := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' }) {
		n, err := strconv.Atoi(field)
		if err != nil {
			return err
		}
		*c = append(*c, n)
	}
	return nil
}
