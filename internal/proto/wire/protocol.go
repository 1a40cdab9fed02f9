// Package wire is the protocol between the host and the agent. It carries the interfaces of package provider as
// calls, each on its own stream of package mux: the host sends a request, and the agent sends values, data or a
// failure. [Client] is the host's end, and trusts nothing that it is sent. [Serve] is the agent's end. A sandbox's
// owner and the far side of a remote provider serve the same calls, and add their own as an [Extension].
//
// The names of the fields of every type that is sent are part of the format, which docs/protocol.md gives.
package wire

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"github.com/sandbox/sandbox/internal/proto/mux"
	"github.com/sandbox/sandbox/provider"
)

const (
	// Version is raised when agents gain a call or a field.
	Version = 2
	// oldest is the lowest version that the host speaks. It must never rise, since memory snapshots hold agents of
	// every release.
	oldest = 1
)

// CheckVersion refuses an agent that this host cannot talk to.
func CheckVersion(agent uint16) error {
	if agent < oldest || agent > Version {
		return fmt.Errorf("%w: the agent speaks protocol %d, and this release speaks up to %d; "+
			"upgrade, or build the agent from this release", errors.ErrUnsupported, agent, Version)
	}
	return nil
}

// The kinds of message.
const (
	kindValue  mux.Kind = iota + 1 // a CBOR value, or its last part
	kindPart                       // an earlier part of a value
	kindError                      // a failure, which ends the call
	kindData                       // bytes of a file, a connection or standard output
	kindStderr                     // bytes of standard error
)

// An op names the operation of a call.
type op string

const (
	opSetup       op = "setup"
	opKillLargest op = "shed"
	opLimit       op = "limit"
	opDisk        op = "disk"
	opUsage       op = "usage"
	opEgress      op = "egress"
	opDial        op = "dial"
	opObserve     op = "observe"
	opAnnounce    op = "announce"

	opFreeze      op = "freeze"
	opThaw        op = "thaw"
	opPrepareDump op = "prepare-dump"
	opMount       op = "mount"
	opCopy        op = "copy"
	opChown       op = "chown"
	opWalk        op = "walk"
	opChanges     op = "changes"

	opStart      op = "start"
	opAttach     op = "attach"
	opProcesses  op = "processes"
	opInput      op = "input"
	opCloseInput op = "close-input"
	opSignal     op = "signal"
	opResize     op = "resize"
	opKill       op = "kill"

	opOpen         op = "open"
	opWrite        op = "write"
	opStat         op = "stat"
	opList         op = "list"
	opMkdir        op = "mkdir"
	opRename       op = "rename"
	opRemove       op = "remove"
	opChmod        op = "chmod"
	opSetOwner     op = "set-owner"
	opSetAttribute op = "set-attribute"
	opSetModTime   op = "set-mod-time"
	opSymlink      op = "symlink"
	opLink         op = "link"
	opPack         op = "pack"
	opUnpack       op = "unpack"
	opSearch       op = "search"
	opSync         op = "sync"
	opWatch        op = "watch"
)

// isUrgent reports whether the call's failure would end the sandbox or lose its files. Such a call may use the
// streams that [mux.Session.OpenUrgently] reserves.
func (o op) isUrgent() bool {
	return slices.Contains([]op{
		opKill, opKillLargest, opFreeze, opThaw, opPrepareDump, opWalk, opChanges, opLimit, opOutlive, opExtension,
	}, o)
}

// A request opens every call. Op says which other fields count. An agent refuses
// a field that it does not know, so a new one, at any depth, must be omitzero.
type request struct {
	Op op
	// Forget lists processes that have exited, to drop before anything else is done.
	Forget []provider.ProcessID `cbor:",omitzero"`

	Setup  *Setup           `cbor:",omitzero"`
	Limits *provider.Limits `cbor:",omitzero"`
	Trust  *Trust           `cbor:",omitzero"`
	Port   int              `cbor:",omitzero"`
	Thaw   *Thaw            `cbor:",omitzero"`
	Walk   *Walk            `cbor:",omitzero"`
	Owners []Owner          `cbor:",omitzero"`
	Names  []string         `cbor:",omitzero"`
	Layer  int              `cbor:",omitzero"`

	Outliving *Outliving       `cbor:",omitzero"`
	Search    *provider.Search `cbor:",omitzero"`

	Command  *provider.Command   `cbor:",omitzero"`
	Process  provider.ProcessID  `cbor:",omitzero"`
	Data     []byte              `cbor:",omitzero"`
	Signal   provider.Signal     `cbor:",omitzero"`
	Size     provider.WindowSize `cbor:",omitzero"`
	TimedOut bool                `cbor:",omitzero"`
	Offset   int64               `cbor:",omitzero"`

	User                 string      `cbor:",omitzero"`
	Path                 string      `cbor:",omitzero"`
	Target               string      `cbor:",omitzero"`
	Mode                 fs.FileMode `cbor:",omitzero"`
	UID, GID             int         `cbor:",omitzero"`
	Seconds, Nanoseconds int64       `cbor:",omitzero"`
	Recursive            bool        `cbor:",omitzero"`
	FollowLink           bool        `cbor:",omitzero"`
}

// Setup is the first call to an agent.
type Setup struct {
	// Env, User and Dir are the defaults for commands and files.
	Env       map[string]string
	User, Dir string
	// Processes and CPUs are the limits that the workload should be shown.
	Processes, CPUs int
	// Remove lists files that the engine needed, and that the workload should not see.
	Remove []string
	// Restored says that the guest comes from a memory snapshot.
	Restored bool
	// Show, if set, asks for the files in [stub.LimitsDir]. It needs version 2.
	Show *ShownLimits `cbor:",omitzero"`
	// Sockets, if set, keeps commands from the host's Unix sockets. It needs version 2.
	Sockets *SocketRules `cbor:",omitzero"`
	// WatchedBinds are the binds that [Client.Announce] will name. They need version 2.
	WatchedBinds []string `cbor:",omitzero"`
	// SignalResizes has the agent send SIGWINCH for a kernel that does not. It needs version 2.
	SignalResizes bool `cbor:",omitzero"`
}

// SocketRules say which Unix sockets commands may connect to, beside those that they serve themselves.
type SocketRules struct {
	// Allowed lists sockets, and directories with all the sockets below them.
	Allowed []string
}

// ShownLimits are the limits that programs in a guest are to find.
type ShownLimits struct {
	Limits provider.Limits
	// AgentMounts says that the agent has CAP_SYS_ADMIN, and is to mount the files itself.
	AgentMounts bool
}

// IDs are the answer to a Setup: the ids of the default user.
type IDs struct{ UID, GID uint32 }

// none is the answer of a call that has no result.
type none struct{}

// attached is the first answer to a start or an attach.
type attached struct {
	ID  provider.ProcessID
	PID int
}

// position precedes a process's output, and gives the offset at which that output starts.
type position struct{ Offset int64 }
