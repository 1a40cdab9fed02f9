package e2b

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/sandbox/sandbox"
)

// labelPrefix marks the commands that clients have started. The rest of the label is a [label].
const labelPrefix = "e2b "

// labelVersion is the version of the labels that this release writes, and the latest that it reads.
const labelVersion = 1

// A label is what E2B's API knows of a command that the library does not. It is kept with the command in the
// guest, and so outlasts a pause.
type label struct {
	// Version and Tag keep their names in every version.
	Version int               `json:"v"`
	Tag     string            `json:"tag,omitzero"`
	Envs    map[string]string `json:"envs,omitempty"`
	Cwd     string            `json:"cwd,omitzero"`
}

// parseLabel reads a process's label, and reports whether a client started the process. It reads what it
// can of a later version's label, so that the command is still listed.
func parseLabel(text string) (l label, isOurs bool) {
	note, isOurs := strings.CutPrefix(text, labelPrefix)
	if !isOurs {
		return l, false
	}
	err := json.Unmarshal([]byte(note), &l)
	return l, l.Version > labelVersion || err == nil && l.Version >= 1
}

// A command is a process that a client has started.
type command struct {
	sandbox.ProcessInfo
	label
}

// A selector is how a client names a command: by its PID or by its tag.
type selector struct {
	PID int
	Tag string
}

// runningCommands lists the commands that have not exited.
func (inst *instance) runningCommands(ctx context.Context) (all []command, _ error) {
	list, err := inst.Processes(ctx)
	for _, info := range list {
		l, isOurs := parseLabel(info.Label)
		if isOurs && info.Exit == nil && len(info.Args) > 0 {
			all = append(all, command{info, l})
		}
	}
	return all, err
}

// findProcess returns the running command that a client has named, or [sandbox.ErrNoProcess].
func (inst *instance) findProcess(ctx context.Context, which selector) (command, error) {
	all, err := inst.runningCommands(ctx)
	i := slices.IndexFunc(all, func(c command) bool {
		return which.PID != 0 && c.PID == which.PID || which.Tag != "" && c.Tag == which.Tag
	})
	if i < 0 {
		return command{}, cmp.Or(err, sandbox.ErrNoProcess)
	}
	if version := all[i].Version; version > labelVersion {
		return command{}, fmt.Errorf(
			"%w: the command's label has version %d, and this release reads up to %d; upgrade",
			errors.ErrUnsupported, version, labelVersion)
	}
	return all[i], nil
}

// maxHandles bounds the process handles that an instance remembers.
const maxHandles = 256

// commands remembers the latest handle of each recent process. A handle that has been detached still takes
// input and signals, and knows how much of the output has been read.
type commands struct {
	// mu guards handles.
	mu      sync.Mutex
	handles map[sandbox.ProcessID]*sandbox.Process
}

// remember keeps p as the handle of its process. If there are too many, it drops that of the oldest process.
func (c *commands) remember(p *sandbox.Process) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.handles == nil {
		c.handles = map[sandbox.ProcessID]*sandbox.Process{}
	}
	if len(c.handles) == maxHandles {
		delete(c.handles, slices.Min(slices.Collect(maps.Keys(c.handles))))
	}
	c.handles[p.ID()] = p
}

// handle returns the remembered handle of a process, or nil.
func (c *commands) handle(id sandbox.ProcessID) *sandbox.Process {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.handles[id]
}
