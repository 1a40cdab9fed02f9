package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox"
)

// downFlags are those of `sandbox down`.
type downFlags struct {
	keeps, removesVolumes bool
	seconds               int
}

// downCommand returns `sandbox down`.
func downCommand() *cobra.Command {
	var f downFlags
	cmd := &cobra.Command{
		Use: "down GROUP", Short: "End the sandboxes of `sandbox up`", Args: cobra.ExactArgs(1),
		Long: "End a group, and remove its sandboxes. Its volumes stay, for the next `sandbox up`.",
		RunE: withManager(func(ctx context.Context, m *sandbox.Manager, args []string) error {
			return f.down(ctx, m, args[0])
		}),
	}
	cmd.Flags().BoolVar(&f.keeps, "keep", false, "save the sandboxes as of one moment, for `sandbox up` to resume")
	cmd.Flags().BoolVarP(&f.removesVolumes, "volumes", "v", false, "remove the volumes too")
	cmd.Flags().IntVarP(&f.seconds, "timeout", "t", 10, "give each service `N` seconds to end")
	cmd.MarkFlagsMutuallyExclusive("keep", "volumes")
	return cmd
}

func (f *downFlags) down(ctx context.Context, m *sandbox.Manager, group string) error {
	members, listErr := m.List(ctx, map[string]string{sandbox.GroupLabel: group})
	volumes, err := m.Volumes(ctx)
	if err := errors.Join(listErr, err); err != nil {
		return err
	}
	members = slices.DeleteFunc(members, func(l sandbox.Listing) bool { // a member's own fork has its labels too
		return l.Name != group+"-"+l.Labels[sandbox.MemberLabel]
	})
	volumes = slices.DeleteFunc(volumes, func(v sandbox.VolumeInfo) bool {
		return !f.removesVolumes || !strings.HasPrefix(v.Name, group+".")
	})
	if group == "" || len(members)+len(volumes) == 0 {
		return fmt.Errorf("%w: group %q", sandbox.ErrNotFound, group)
	}
	if f.keeps {
		askOwnerToPause(ctx, m, members)
	}
	failures := make([]error, len(members))
	var ending sync.WaitGroup
	for i, member := range members {
		ending.Go(func() { failures[i] = f.end(ctx, m, member.Name) })
	}
	ending.Wait()
	for _, volume := range volumes {
		failures = append(failures, m.RemoveVolume(ctx, volume.Name))
	}
	return errors.Join(failures...)
}

// askOwnerToPause returns once the process of `sandbox up` has paused the group, which only it can do as of one moment.
// Where there is no signal for that, the members are left to be stopped one by one.
func askOwnerToPause(ctx context.Context, m *sandbox.Manager, members []sandbox.Listing) {
	for _, member := range members {
		if member.State == sandbox.Running && signalOwner(ctx, m, member) {
			return
		}
	}
}

// signalOwner reports whether it has had a member's owner end it. Only a command that still runs shows that the owner
// is `sandbox up`, and not a program of the user's.
func signalOwner(ctx context.Context, m *sandbox.Manager, member sandbox.Listing) bool {
	conn, err := m.Connect(ctx, member.Name) // which shows that the listed process is still the owner
	if err != nil {
		return false
	}
	defer conn.Close()
	main, _, _ := mainCommand(ctx, conn)
	if main.Label != recordedLabel {
		return false
	}
	owner, err := os.FindProcess(member.PID)
	if err != nil || owner.Signal(syscall.SIGTERM) != nil {
		return false
	}
	select {
	case <-conn.Done():
	case <-ctx.Done():
	}
	return true
}

// end stops one member, and removes it unless it is to be kept.
func (f *downFlags) end(ctx context.Context, m *sandbox.Manager, name string) error {
	if conn, err := m.Connect(ctx, name); err == nil {
		if !f.keeps {
			endMainCommand(ctx, conn, time.Duration(f.seconds)*time.Second)
		}
		conn.Close()
	}
	if err := m.Stop(ctx, name); err != nil || f.keeps {
		return err
	}
	return removeSandbox(ctx, m, name, false)
}
