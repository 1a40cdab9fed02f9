package runc

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"

	"github.com/sandbox/sandbox/internal/engine/container"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// CRIU is run by itself, and not through runc, which knows nothing of later mounts.
// It restores into new overlays, whose lower layers have the files as they were.

func findCRIU() string {
	for _, name := range []string{"criu", "/usr/sbin/criu", "/usr/local/sbin/criu"} {
		if found, err := exec.LookPath(name); err == nil {
			found, _ = hostfs.Resolve(found) // or it counts as absent
			return found
		}
	}
	return ""
}

func keeps(host container.Host) (provider.Persistence, provider.Obstacle) {
	switch {
	case !host.Privileged:
		return provider.Filesystem, provider.Obstacle{Reason: "CRIU needs root", Remedy: "run as root, or use gVisor"}
	case host.Helper == "":
		return provider.Filesystem, provider.Obstacle{Reason: "CRIU is not installed", Remedy: installCRIU}
	}
	return provider.Memory, provider.Obstacle{}
}

const installCRIU = "install a current release of CRIU, or use gVisor"

// externals are what CRIU leaves out of a checkpoint, and is given anew.
type externals struct {
	// Streams are the agent's standard ones, as /proc names them.
	Streams [3]string `json:"streams"`
	// Sources are the supervisor's paths of the guest's mounts.
	Sources []string `json:"sources"`
}

func criu(l *container.Launch, verb string, args ...string) []string {
	return append([]string{
		l.Helper, verb, "--no-default-config", "-v1", "--images-dir", supervisor.Memory, "--work-dir", supervisor.Stage,
		"--manage-cgroups=ignore", "--empty-ns=net", "--network-lock=skip", "--tcp-established", "--file-locks", "--skip-in-flight",
	}, args...)
}

func checkpoint(ctx context.Context, g *container.Guest, dir string) (c provider.Checkpoint, _ error) {
	text, err := os.ReadFile(g.Supervisor.HostPath(supervisor.PIDFile))
	if err != nil {
		return c, err
	}
	pid := strings.TrimSpace(string(text))
	var outside externals
	for fd := range outside.Streams {
		if outside.Streams[fd], err = os.Readlink(g.Supervisor.HostPath(fmt.Sprintf("/proc/%s/fd/%d", pid, fd))); err != nil {
			return c, err
		}
	}
	mounts, err := externalMounts(g, pid)
	if err != nil {
		return c, err
	}
	// A deleted file is kept with the memory, so it is bounded by that and not by the disk.
	command := criu(g.Launch, "dump", "--tree", pid, "--leave-running", "--ghost-limit=1G")
	for _, m := range mounts {
		command = append(command, fmt.Sprintf("--external=mnt[%s]:m%d", m.target, len(outside.Sources)))
		outside.Sources = append(outside.Sources, m.source)
	}
	if err := cmp.Or(g.Supervisor.Lend(ctx, dir), g.PrepareDump(ctx)); err != nil {
		return c, err
	}
	if err := g.Supervisor.Run(ctx, command, nil); err != nil {
		return c, err
	}
	c.State, err = json.Marshal(outside)
	return c, err
}

type externalMount struct{ source, target string }

func readMounts(g *container.Guest, pid string) ([]*mountinfo.Info, error) {
	file, err := os.Open(g.Supervisor.HostPath("/proc/" + pid + "/mountinfo"))
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return mountinfo.GetMountsFromReader(file, nil)
}

// externalMounts matches mounts by what they show, since the guest may have moved their targets.
func externalMounts(g *container.Guest, pid string) (found []externalMount, _ error) {
	inside, err := readMounts(g, pid)
	outside, outsideErr := readMounts(g, "1")
	if err := cmp.Or(err, outsideErr); err != nil {
		return nil, err
	}
	for _, m := range inside {
		var sources []string
		for _, other := range outside {
			switch at := other.Mountpoint; {
			case m.Mountpoint == "/", other.Major != m.Major, other.Minor != m.Minor:
			case at == "/dev" || at == supervisor.Stage && m.Root == "/"+path.Base(supervisor.StagedTUN):
				sources = append(sources, path.Join(at, m.Root))
			case other.Root == m.Root && isGiven(at):
				sources = append(sources, at)
			}
		}
		// One directory may be bound twice, and only once writable.
		if i := slices.IndexFunc(g.Launch.Config.Binds, func(b provider.Bind) bool { return b.Guest == m.Mountpoint }); slices.Contains(sources, supervisor.BindSource(i)) {
			sources = []string{supervisor.BindSource(i)}
		}
		if len(slices.Compact(sources)) == 1 {
			found = append(found, externalMount{sources[0], m.Mountpoint})
		}
	}
	return found, nil
}

func isGiven(at string) bool {
	kind := strings.TrimRight(at, "0123456789")
	return at == supervisor.Agent || tree.Within(supervisor.Rootfs, at) && at != supervisor.Rootfs ||
		kind+"0" == supervisor.BindSource(0) || kind+"0" == supervisor.MountSource(0)
}

func adaptToResume(l *container.Launch) error {
	var outside externals
	if err := json.Unmarshal(l.Resumed, &outside); err != nil {
		return err
	}
	command := criu(l, "restore", "--restore-detached", "--root", supervisor.BareRoot, "--pidfile", supervisor.PIDFile, "--action-script", supervisor.Self)
	for fd, stream := range outside.Streams {
		command = append(command, fmt.Sprintf("--inherit-fd=fd[%d]:%s", 3+fd, stream))
	}
	for i, source := range outside.Sources {
		command = append(command, "--external=mnt[m"+strconv.Itoa(i)+"]:"+source)
	}
	for i, m := range l.Config.Resume.Mounts {
		l.Plan.Mounts = append(l.Plan.Mounts, supervisor.Mount{Layer: i + 1, Mount: m})
	}
	l.Plan.Command, l.Plan.StartEarly, l.Plan.ForCRIU = command, false, true
	return nil
}
