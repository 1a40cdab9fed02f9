package e2b

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/sandbox/sandbox"
)

// labelPrefix marks the commands that clients have started. The rest of the label is a [label].
const labelPrefix = "e2b "

// A label stays with its command in the guest, and so outlasts a pause.
type label struct {
	Tag  string            `json:"tag,omitzero"`
	Envs map[string]string `json:"envs,omitempty"`
	Cwd  string            `json:"cwd,omitzero"`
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
		c := command{ProcessInfo: info}
		if note, isOurs := strings.CutPrefix(info.Label, labelPrefix); isOurs && info.Exit == nil && len(info.Args) > 0 && json.Unmarshal([]byte(note), &c.label) == nil {
			all = append(all, c)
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
