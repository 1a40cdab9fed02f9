// Package vmboot takes a virtual machine from its initramfs to a running agent.
package vmboot

import (
	"errors"
	"flag"
	"fmt"
	"strconv"
	"strings"
)

const (
	// Port is the vsock port on which the agent waits for the host. The agents in memory snapshots do too, so it never changes.
	Port = 1024
	// ModulesDir holds the kernel's modules in the initramfs, named in load order.
	ModulesDir = "/modules"
	// EmptySlot is the size of a disk that stands in for a later mount.
	EmptySlot = 4096
	// WriteFailure is what the agent prints on the console when it ends the machine because its disk has failed.
	WriteFailure = "the disk refused a write"
)

// Config travels on the kernel's command line, so it must hold nothing secret.
//
// The first disk takes the guest's changes. The others hold the image's layers,
// bottom first, as directories 0, 1, ... Slots for mounts follow those.
type Config struct {
	// LayersPerDisk has an entry for each of the image's disks.
	LayersPerDisk []int
	// HasBase says that the last of them is a snapshot of changes.
	HasBase            bool
	AllowNewPrivileges bool
	// OnlyChanges is for a machine that serves the first disk as an earlier one left it.
	// The other disks are those that the earlier one had, with an empty slot for any that is lost.
	OnlyChanges bool
	// Unjournalled says that the earlier machine ran the first release's agent. No other disk is needed then.
	Unjournalled bool

	// The workload's limits; zero is none.
	Memory    int64
	Processes int
	CPUs      float64

	// Channel, if set, is a serial port that leads to the host in place of vsock.
	Channel string
}

func (c *Config) flags() *flag.FlagSet {
	flags := flag.NewFlagSet("boot", flag.ContinueOnError)
	flags.Var((*counts)(&c.LayersPerDisk), "layers", "")
	flags.BoolVar(&c.HasBase, "base", c.HasBase, "")
	flags.BoolVar(&c.AllowNewPrivileges, "newprivs", c.AllowNewPrivileges, "")
	flags.BoolVar(&c.OnlyChanges, "salvage", c.OnlyChanges, "")
	flags.BoolVar(&c.Unjournalled, "unjournalled", c.Unjournalled, "")
	flags.Int64Var(&c.Memory, "memory", c.Memory, "")
	flags.IntVar(&c.Processes, "pids", c.Processes, "")
	flags.Float64Var(&c.CPUs, "cpus", c.CPUs, "")
	flags.StringVar(&c.Channel, "channel", c.Channel, "")
	return flags
}

// Args are what the agent is to be started with.
func (c Config) Args() []string {
	args := []string{"boot"}
	c.flags().VisitAll(func(f *flag.Flag) { args = append(args, fmt.Sprintf("-%s=%s", f.Name, f.Value)) })
	return args
}

// Parse reads what follows "boot".
func Parse(args []string) (c Config, err error) {
	err = c.flags().Parse(args)
	return c, err
}

type counts []int

func (c *counts) String() string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(*c), "[]"), " ", ",")
}

func (c *counts) Set(text string) (err error) {
	for field := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' }) {
		n, badNumber := strconv.Atoi(field)
		*c, err = append(*c, n), errors.Join(err, badNumber)
	}
	return err
}
