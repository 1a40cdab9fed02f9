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

const labelVersion = 1

// A label stays with its command in the guest, and so outlasts a pause.
type label struct {
	// Version and Tag keep their names in every version.
	Version int               `json:"v"`
	Tag     string            `json:"tag,omitzero"`
	Envs    map[string]string `json:"envs,omitempty"`
	Cwd     string            `json:"cwd,omitzero"`
}

// parseLabel takes what it can from a later version's, so that the command is still listed.
func parseLabel(text string) (l label, isOurs bool) {
	note, isOurs := strings.CutPrefix(text, labelPrefix)
	if !isOurs {
		return l, false
	}
	err := json.Unmarshal([]byte(note), &l)
	return l, l.Version > labelVersion || err == nil && l.Version >= 1
}

type command struct {
	sandbox.ProcessInfo
	label
}

type selector struct {
	PID int
	Tag string
}

func (g *guest) running(ctx context.Context) (all []command, _ error) {
	list, err := g.Processes(ctx)
	for _, info := range list {
		if l, isOurs := parseLabel(info.Label); isOurs && info.Exit == nil && len(info.Args) > 0 {
			all = append(all, command{info, l})
		}
	}
	return all, err
}

func (g *guest) findProcess(ctx context.Context, which selector) (command, error) {
	all, err := g.running(ctx)
	i := slices.IndexFunc(all, func(c command) bool {
		return which.PID != 0 && c.PID == which.PID || which.Tag != "" && c.Tag == which.Tag
	})
	if i < 0 {
		return command{}, cmp.Or(err, sandbox.ErrNoProcess)
	}
	if version := all[i].Version; version > labelVersion {
		return command{}, fmt.Errorf("%w: the command's label has version %d, and this release reads up to %d; upgrade", errors.ErrUnsupported, version, labelVersion)
	}
	return all[i], nil
}

const maxHandles = 256

// commands hold the latest view of the latest processes. One that has been detached still takes input and signals.
type commands struct {
	mu      sync.Mutex
	handles map[sandbox.ProcessID]*sandbox.Process
}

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

// handle returns nil if there is none.
func (c *commands) handle(id sandbox.ProcessID) *sandbox.Process {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.handles[id]
}
