// Package lifecycle says where a sandbox is in its life, and what may be done to it there.
//
// The states, their transitions and the operations that each allows are one table, in this file.
// A [Machine] walks that table for one sandbox. It also keeps the sandbox's deadlines, and the lock that
// lets one operation at a time change or save the sandbox.
package lifecycle

import "slices"

// A State is a stage in a sandbox's life.
type State string

// The states.
const (
	// Starting is a sandbox that a creation or a claim is setting up. No caller has it yet.
	Starting State = "starting"
	// Pooled is a pool's member, from its boot until a claim takes it.
	Pooled State = "pooled"
	// Running is a sandbox that its caller has.
	Running State = "running"
	// Replacing is a frozen sandbox whose successor a rollback is starting.
	Replacing State = "replacing"
	// Stopping is a sandbox that was closed or has timed out, and is being saved for the last time.
	Stopping State = "stopping"
	// Held is a sandbox that timed out and could not be saved. Its owner may still take files out.
	Held State = "held"
	// Ended is a sandbox whose guest is gone or going. Its files are being salvaged, and its resources freed.
	Ended State = "ended"
	// Released is a sandbox of which nothing is left but its saves and its log.
	Released State = "released"
)

// An event is what moves a sandbox from one State to another.
type event string

const (
	claim         event = "claim"
	ready         event = "ready"
	beginReplace  event = "begin replace"
	cancelReplace event = "cancel replace"
	stop          event = "stop"
	hold          event = "hold"
	end           event = "end"
	release       event = "release"
)

// An Operation is a class of calls that a State allows or refuses together.
type Operation string

// The operations.
const (
	// Read looks at files or processes, and changes nothing.
	Read Operation = "read"
	// Work changes the guest or gives it more: a command, a write, a connection, a mount, a policy, a limit.
	Work Operation = "work"
	// Save takes the guest's state out: a snapshot, a pause, the workspace's changes.
	Save Operation = "save"
	// SetName gives the sandbox a name or takes its name away.
	SetName Operation = "name"
)

// A row holds the rules of one State.
type row struct {
	allows []Operation
	next   map[event]State
}

var table = map[State]row{
	Starting: {
		allows: []Operation{Read, Work, Save},
		next:   map[event]State{ready: Running, end: Ended},
	},
	Pooled: {
		allows: []Operation{Read, Work, Save}, // for the warm-up
		next:   map[event]State{claim: Starting, end: Ended},
	},
	Running: {
		allows: []Operation{Read, Work, Save, SetName},
		next:   map[event]State{beginReplace: Replacing, stop: Stopping, end: Ended},
	},
	Replacing: {
		allows: []Operation{Read, Work, Save, SetName}, // those that need a lock wait for the rollback
		next:   map[event]State{cancelReplace: Running, stop: Stopping, end: Ended},
	},
	Stopping: {
		allows: []Operation{Read, Save, SetName},
		next:   map[event]State{hold: Held, end: Ended},
	},
	Held: {
		allows: []Operation{Read, Save, SetName},
		next:   map[event]State{end: Ended},
	},
	Ended: {
		next: map[event]State{release: Released},
	},
	Released: {},
}

// Allows reports whether a sandbox in this state takes an operation.
func (s State) Allows(op Operation) bool { return slices.Contains(table[s].allows, op) }

// after returns the state that an event leads to. It reports false if the event does not apply to s.
func (s State) after(e event) (State, bool) {
	next, ok := table[s].next[e]
	return next, ok
}

// HasCaller reports whether a live sandbox in this state has been handed to a caller.
func (s State) HasCaller() bool { return s != Starting && s != Pooled }
