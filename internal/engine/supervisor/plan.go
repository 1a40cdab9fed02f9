//go:build linux

// Package supervisor stands between the host's process and a runtime, which is runc, runsc or Firecracker.
//
// The supervisor is the agent's binary in a second role: process 1 of new PID and mount namespaces, where it builds
// the root filesystem and runs the runtime. So the host never sees a mount. The supervisor ends when its owner does,
// unless it has [Terms], and the kernel then removes everything in those namespaces.
//
// The owner calls [Launch], and talks to the supervisor through a [Process]. The supervisor's own process calls [Run].
//
// These terms are used throughout:
//   - The plan is all that a supervisor is to do at its start. Later work comes as requests on the control socket.
//   - The stage is the private tmpfs, at [Stage], in which the supervisor makes its mounts.
//   - The stream joins the owner to the standard input and output of the guest's agent.
//   - A layer is one overlay of the guest: 0 is its root, and each [Mount] has a higher number. A layer's changes
//     are what the guest wrote there.
//   - A helper is a command, such as a checkpoint, that the supervisor runs outside the guest's cgroups.
//   - A save on exit keeps the guest's files when the owner has gone or has stopped the sandbox.
package supervisor

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"

	"github.com/sandbox/sandbox/internal/engine/intercept"
	"github.com/sandbox/sandbox/internal/engine/limiter"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// Stage is a private tmpfs. The runtime's unprivileged parts can reach it, as
// they could not the state directory, and paths in it are short.
const Stage = "/dev/shm"

// These are the paths in the stage where the runtime finds things. Memory snapshots hold some of them, so they cannot
// change.
const (
	Bundle      = Stage
	Rootfs      = Stage + "/rootfs"
	BareRoot    = Stage + "/bare"
	Agent       = Stage + "/agent"
	Self        = Stage + "/self"
	RuntimeRoot = Stage + "/run"
	Scratch     = Stage + "/scratch"
	StagedTUN   = Stage + "/tun"
	PIDFile     = Stage + "/pid"
	Memory      = Stage + "/memory"
	// Changes is where the plan's Disk or Upper is mounted.
	Changes = Stage + "/" + changesDir
	// Slots is the ShowAt of a runtime whose guest binds its own mounts into place.
	Slots = Stage + "/slots"
)

// TUN is the device that an agent captures connections with.
const TUN = "/dev/net/tun"

// TmpMarker keeps /tmp from being empty, which gVisor would take as a request
// to hold it in memory. The agent is to remove it.
const TmpMarker = "/tmp/.sandbox"

// IDs is how many user and group ids a guest has, when it has more than one.
const IDs = 1 << 16

// RandomID picks the first host id of a sandbox, from the range that systemd leaves to containers but above what
// useradd hands out. Two sandboxes that draw the same id are still apart in every namespace.
func RandomID() int {
	const first, last = 0x2400, 0x6fff
	return (first + rand.IntN(last-first+1)) * IDs
}

// CheckVisible refuses host paths that the supervisor's own mounts would cover.
func CheckVisible(paths ...string) error {
	for _, path := range paths {
		for _, covered := range []string{"/dev", "/proc", "/sys"} {
			if hostfs.Contains(covered, path) {
				reason := fmt.Sprintf("%s is under %s", path, covered)
				return &provider.Obstacle{Reason: reason, Remedy: "use another directory"}
			}
		}
	}
	return nil
}

// version is raised with any change to what a plan or a request means. The binary may
// be another release's, and must not go ahead with a confinement that it does not know.
const version = 3

// readPlan decodes a plan, and refuses one that has another version or an unknown field.
func readPlan(r io.Reader) (Plan, error) {
	var text json.RawMessage
	if err := json.NewDecoder(r).Decode(&text); err != nil {
		return Plan{}, err
	}
	var header struct{ Version int }
	if err := json.Unmarshal(text, &header); err != nil || header.Version != version {
		return Plan{}, otherReleaseError(header.Version)
	}
	var plan Plan
	strict := json.NewDecoder(bytes.NewReader(text))
	strict.DisallowUnknownFields()
	if err := strict.Decode(&plan); err != nil {
		return Plan{}, otherReleaseError(header.Version)
	}
	return plan, nil
}

// otherReleaseError reports a plan that this program does not understand.
func otherReleaseError(planVersion int) error {
	return fmt.Errorf("the plan has version %d, and this program was built for another release, with version %d; "+
		"install the two together", planVersion, version)
}

// A Plan is all that a supervisor is to do.
type Plan struct {
	// Version is set by [Launch].
	Version int
	// Agent is the path of the agent's binary on the host. GuestAgent, if set, is another build for the guest to run.
	Agent, GuestAgent string
	// Work, if set, is the sandbox's directory on the host.
	Work string
	// ExitSave says whether, and how, the guest's files are saved on exit.
	ExitSave ExitSave `json:"Will"`
	// FirstID is the host's id for the guest's root. It is zero when the host's
	// process is not root, and the guest then has that process's one id.
	FirstID int

	// Jail, if set, takes the place of a root filesystem and a configuration.
	Jail *Jail

	// Layers are the image's directories, topmost first.
	Layers   []string
	HostDirs []HostDir
	// Base, if set, is a tree that lies over Layers and HostDirs.
	Base string
	// Mounts are mounted before the guest starts, each at its [MountSource].
	Mounts []Mount
	// ShowAt, if set, is the directory in which Shown appear.
	ShowAt string
	Shown  []Shown
	// Memory, if set, is the directory of a checkpoint, which appears read-only at [Memory].
	Memory string
	// Disk is an ext4 image for the overlays' changes. If Disk is empty, they go to the directory Upper.
	Disk, Upper string
	// RuntimeKeepsRoot says that the runtime has its own overlay over the root, for which it gets
	// [Scratch] on the same disk. The supervisor then has the changes of mounts alone.
	RuntimeKeepsRoot bool
	// Intercept, if set, has the supervisor answer some of gVisor's system calls on the overlays, in place of what a
	// Disk or Trusted would give them.
	Intercept *intercept.Config `json:",omitzero"`
	// OwnerMarks says that the owners in the upper directories are marks, which such a supervisor has written.
	OwnerMarks bool
	// Trusted makes each overlay a [tree.TrustedOverlay], which needs a FirstID.
	Trusted bool
	// FileHandles lets CRIU find the files that a guest watches. It needs Trusted.
	FileHandles bool
	// VolatileRoot has the root's overlay ignore fsync, so that its end need not sync the filesystem of Upper.
	VolatileRoot bool
	// MarkTmp adds [TmpMarker] to the root.
	MarkTmp bool
	// OnlyChanges runs nothing, and serves the changes that an earlier supervisor left. It
	// needs the earlier plan's lower layers only for what an upper directory does not hold in full.
	OnlyChanges bool

	Binds []provider.Bind
	// Guard, if set, keeps privileged files out of the writable Binds.
	Guard *intercept.Guard `json:",omitzero"`
	// CoverSockets hides the host's sockets in each of Binds that does not ask for them.
	CoverSockets bool
	// User is the guest's user, who appears to own the files in Binds.
	User string

	// Cgroups are the directories of the cgroups that the runtime starts in. CgroupUnified says that they are on v2.
	Cgroups       []string
	CgroupUnified bool
	// Limiter, if set, has the limits that Cgroups cannot hold, for the supervisor to enforce.
	Limiter *limiter.Config `json:",omitzero"`

	// StageTUN asks for [StagedTUN], which the guest's ids can open.
	StageTUN bool
	// Expose maps names in the Stage to host paths that the runtime needs.
	Expose map[string]string
	// Config is the OCI configuration, which is written to config.json in [Bundle].
	Config json.RawMessage
	// Command starts the runtime, or is the command of the Jail.
	Command []string
	// Expendable has a host that runs out of memory kill the runtime before any other program.
	Expendable bool
	// Pipes makes the stream of two pipes, in place of a socket.
	Pipes bool
	// ForCRIU prepares for a Command that is a restore by CRIU. CRIU gets its standard streams as 3, 4 and 5 too,
	// since it closes what it inherits; [BareRoot], since it cannot bind a root that has mounts in it; and [Self],
	// to run [Hook].
	ForCRIU bool
	// StartEarly lets the runtime start up while the stage is built. It then
	// waits for its configuration on a FIFO, so it must read that once only.
	StartEarly bool
}

// A HostDir is a directory of the host that the guest sees at the same path. The guest can read only what every user
// of the host may read.
type HostDir struct {
	Path string
	// Hidden are relative to Path.
	Hidden []string
}
