package runc

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"

	"github.com/sandbox/sandbox/internal/engine/container"
	"github.com/sandbox/sandbox/internal/engine/relock"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// CRIU is run by itself, and not through runc, which knows nothing of later mounts.
// It restores into new overlays, whose lower layers have the files as they were.

// findCRIU returns the path of criu, or "" if it is not installed. It is often not on an ordinary PATH.
func findCRIU() string {
	for _, name := range []string{"criu", "/usr/sbin/criu", "/usr/local/sbin/criu"} {
		if found, err := exec.LookPath(name); err == nil {
			found, _ = hostfs.Resolve(found) // a path that cannot be resolved counts as absent
			return found
		}
	}
	return ""
}

// maxPersistence is [container.Runtime.MaxPersistence]. Saving memory needs CRIU, which needs root.
func maxPersistence(host container.Host) (provider.Persistence, provider.Obstacle) {
	switch {
	case !host.Privileged:
		return provider.Filesystem, provider.Obstacle{Reason: "CRIU needs root", Remedy: "run as root, or use gVisor"}
	case host.Helper == "":
		return provider.Filesystem, provider.Obstacle{Reason: "CRIU is not installed", Remedy: installCRIU}
	}
	return provider.Memory, provider.Obstacle{}
}

const installCRIU = "install a current release of CRIU, or use gVisor"

// externals are what CRIU leaves out of a checkpoint, and must be given anew at a restore. They are the checkpoint's
// State.
type externals struct {
	// Streams are the agent's standard streams, as /proc names them.
	Streams [3]string `json:"streams"`
	// Sources are the supervisor's paths of the guest's mounts.
	Sources []string `json:"sources"`
	// Locks are those that a restore drops.
	Locks []relock.Lock `json:"locks,omitempty"`
}

// criuCommand returns a command line of CRIU, with the options that a dump and a restore share.
func criuCommand(l *container.Launch, verb string, args ...string) []string {
	return append([]string{
		l.Helper, verb, "--no-default-config", "-v1",
		"--images-dir", supervisor.Memory, "--work-dir", supervisor.Stage,
		"--manage-cgroups=ignore", "--empty-ns=net", "--network-lock=skip",
		"--tcp-established", "--file-locks", "--skip-in-flight",
	}, args...)
}

// checkpoint is [container.Runtime.Checkpoint]. The guest goes on running afterwards.
func checkpoint(ctx context.Context, s *container.Sandbox, dir string) (c provider.Checkpoint, _ error) {
	text, err := os.ReadFile(s.Supervisor.HostPath(supervisor.PIDFile))
	if err != nil {
		return c, err
	}
	pid := strings.TrimSpace(string(text))
	var outside externals
	for fd := range outside.Streams {
		link := s.Supervisor.HostPath(fmt.Sprintf("/proc/%s/fd/%d", pid, fd))
		if outside.Streams[fd], err = os.Readlink(link); err != nil {
			return c, err
		}
	}
	mounts, err := externalMounts(s, pid)
	if err != nil {
		return c, err
	}
	if outside.Locks, err = relock.List(s.Supervisor.HostPath("/proc")); err != nil {
		return c, err
	}
	// A deleted file is kept with the memory, so it is bounded by that and not by the disk.
	command := criuCommand(s.Launch, "dump", "--tree", pid, "--leave-running", "--ghost-limit=1G")
	for _, m := range mounts {
		command = append(command, fmt.Sprintf("--external=mnt[%s]:m%d", m.target, len(outside.Sources)))
		outside.Sources = append(outside.Sources, m.source)
	}
	if err := s.Supervisor.ShareCheckpointDir(ctx, dir); err != nil {
		return c, err
	}
	if err := s.PrepareDump(ctx); err != nil {
		return c, err
	}
	if err := s.Supervisor.DropInterfaceNews(ctx); err != nil {
		return c, err
	}
	if err := s.Supervisor.Run(ctx, command, nil); err != nil {
		return c, err
	}
	c.State, err = json.Marshal(outside)
	return c, err
}

// adaptToResume makes l start the guest with a restore by CRIU, in place of runc.
func adaptToResume(l *container.Launch) error {
	var outside externals
	if err := json.Unmarshal(l.Resumed, &outside); err != nil {
		return err
	}
	command := criuCommand(l, "restore", "--restore-detached", "--root", supervisor.BareRoot,
		"--pidfile", supervisor.PIDFile, "--action-script", supervisor.Self)
	for fd, stream := range outside.Streams {
		command = append(command, fmt.Sprintf("--inherit-fd=fd[%d]:%s", 3+fd, stream))
	}
	for i, source := range outside.Sources {
		command = append(command, "--external=mnt[m"+strconv.Itoa(i)+"]:"+source)
	}
	for i, m := range l.Config.Resume.Mounts {
		l.Plan.Mounts = append(l.Plan.Mounts, supervisor.Mount{Layer: i + 1, Mount: m})
	}
	l.Plan.Command = command
	l.Plan.StartEarly = false
	l.Plan.ForCRIU = true
	if len(outside.Locks) > 0 {
		l.Restored = func(ctx context.Context, s *container.Sandbox) error { return s.Supervisor.Relock(ctx, outside.Locks) }
	}
	return nil
}
